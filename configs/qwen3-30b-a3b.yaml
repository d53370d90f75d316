# A mixture of experts, on four GPUs of 80 GB joined by NVLink.
# A starting point that has not run on a GPU: measure it on your own traffic with `baton bench`.
model: Qwen/Qwen3-30B-A3B
device: cuda
prefill: 0  # colocated; to split, give prefill: 1 and decode: 1
decode: 2
tensor_parallel: 2  # on one GPU, the weights would leave little for KV
max_model_len: 32768
