# A mixture of experts, on four GPUs of 80 GB joined by NVLink.
model: Qwen/Qwen3-30B-A3B
device: cuda
prefill: 0  # a worker runs 256 streams at most, and this model's traffic would fill a lone one
decode: 2
tensor_parallel: 2  # on one GPU, the weights would leave little for KV
max_model_len: 32768
