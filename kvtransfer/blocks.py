"""Block arithmetic that holds for every kind of pool."""

from dataclasses import dataclass


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


@dataclass(frozen=True)
class Footprint:
    """The tokens that a request may keep in the cache. A `CacheSpec` turns them into blocks."""

    tokens: int  # the most that each sequence computes
    sequences: int = 1
    shared: int = 0  # the leading tokens that the sequences have in common
    tentative: int = 0  # the most that are written past the computed tokens, and then rolled back
