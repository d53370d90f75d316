# Four GPUs of 80 GB, joined by NVLink. The model is gated: set HF_TOKEN.
model: google/gemma-3-27b-it
device: cuda
prefill: 2  # one worker of two ranks does as well
decode: 1
decode_tensor_parallel: 2  # on one GPU, the weights would leave little for KV
max_model_len: 65536
