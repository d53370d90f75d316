"""Turning logits into tokens, and tokens into finished choices."""
