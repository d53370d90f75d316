# One worker with every core, which is the fastest choice on a small machine.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prefill: 0
decode: 1
