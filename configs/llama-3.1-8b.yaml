# Four GPUs of 40 GB or more, joined by NVLink. The model is gated: set HF_TOKEN.
# A starting point that has not run on a GPU: measure it on your own traffic with `baton bench`.
model: meta-llama/Llama-3.1-8B-Instruct
device: cuda
prefill: 1
decode: 1
tensor_parallel: 2  # one copy of the weights on two GPUs leaves more for KV than two copies
max_model_len: 32768
