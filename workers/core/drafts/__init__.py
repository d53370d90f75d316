"""Speculative decoding. Each proposer has a drafter, which plans, and a side on the device."""
