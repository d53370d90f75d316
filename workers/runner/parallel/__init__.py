"""Tensor parallelism: one worker as several processes, of which the first leads."""
