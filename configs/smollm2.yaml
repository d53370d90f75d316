# One prefill and one decode worker, on a GPU if there is one. The counts split even a single GPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prefill: 1
decode: 1
