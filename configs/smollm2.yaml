# One prefill and one decode worker, on a GPU if there is one.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prefill: 1
decode: 1
