# A mixture of experts, on four GPUs of 80 GB.
model: Qwen/Qwen3-30B-A3B
device: cuda
prefill: 2
decode: 1
decode_tensor_parallel: 2
max_batch_tokens: 8192  # each expert gets one token in 16, so it takes more to keep them busy
max_model_len: 32768
