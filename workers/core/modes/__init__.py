"""Decoding modes: sampling, grammars, beam search, prompt logprobs and scoring."""
