# One node with eight GPUs of 80 GB, joined by NVLink. The model is gated: set HF_TOKEN.
# A starting point that has not run on a GPU: measure it on your own traffic with `baton bench`.
model: meta-llama/Llama-3.3-70B-Instruct
device: cuda
prefill: 1
decode: 1
tensor_parallel: 4  # on two, the weights would leave almost nothing for KV
max_model_len: 131072
