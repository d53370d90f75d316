"""Tensor parallelism: one worker as several processes, of which the first leads.

Each rank has its heads' part of every block, under the same id. A forward pass ends in a sum over
all ranks, so when the first sees a step end, every rank's KV is written. A follower's part of a
write or a copy that starts in mid-step waits for the step's end.
"""
