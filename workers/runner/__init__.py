"""Runs a scheduled step on the device: drafts, the forward pass, logits and sampling."""
