# Four GPUs of 80 GB. The model is gated: set HF_TOKEN.
model: google/gemma-3-27b-it
device: cuda
prefill: 2  # a prompt is bound by arithmetic, so narrow workers waste none on collectives
decode: 1
decode_tensor_parallel: 2  # a token is bound by reading the weights, which two ranks halve
max_model_len: 65536
