"""The adapter for OpenAI's API, with vLLM's additions: its bodies and the JSON of its answers."""
