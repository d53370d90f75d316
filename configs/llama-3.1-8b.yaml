# Four GPUs of 40 GiB or more. The model is gated: set HF_TOKEN.
model: meta-llama/Llama-3.1-8B-Instruct
device: cuda
prefill: 2
decode: 2
max_model_len: 32768
