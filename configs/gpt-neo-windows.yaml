# Two attention windows. /status shows a pool for each, and how little of the windowed one travels.
model: EleutherAI/gpt-neo-125m
dtype: float32
disaggregate: always
kv_cache_tokens: 8192
