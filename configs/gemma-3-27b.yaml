# Four GPUs of 80 GB, joined by NVLink. The model is gated: set HF_TOKEN.
# A starting point that has not run on a GPU: measure it on your own traffic with `baton bench`.
model: google/gemma-3-27b-it
device: cuda
prefill: 2
decode: 1
decode_tensor_parallel: 2  # on one GPU, the weights would leave little for KV
max_model_len: 65536
