"""The paged KV cache, as bookkeeping: block ids and hashes, never tensors."""
