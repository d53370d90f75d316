"""The host's side of speculative decoding: when to draft, how far, and the draft model's cache."""
