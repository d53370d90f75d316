"""Each file says how a family's `config.json` reads, and how it differs from Llama."""
