# A mixture of experts, on four GPUs of 80 GB.
model: Qwen/Qwen3-30B-A3B
device: cuda
prefill: 0  # a prompt computes few of its weights, so a prefill worker would mostly wait
decode: 2
tensor_parallel: 2  # on one GPU, the weights would leave little for KV
max_model_len: 32768
