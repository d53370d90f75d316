"""Arithmetic of blocks and windows, shared by the cache, the scheduler and the router."""

from collections.abc import Container, Mapping
from dataclasses import dataclass

from kvtransfer.layout import PoolId


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def first_visible_block(position: int, window: int | None, block_size: int) -> int:
    """The earliest block that the token at `position` attends to."""
    return 0 if window is None else max(0, position - window + 1) // block_size


def handoff_blocks(tokens: int, window: int | None, block_size: int) -> range:
    """The blocks that a worker needs in order to go on from `tokens` computed elsewhere.

    The window is taken from the last block boundary, or a repeat of the prompt would miss there.
    """
    boundary = tokens - tokens % block_size
    return range(first_visible_block(boundary, window, block_size), blocks_for(tokens, block_size))


def longest_hit(
    hashes: list[bytes], limit: int, pools: Mapping[PoolId, Container[bytes]], block_size: int
) -> int:
    """The longest prefix, of at most `limit` tokens, whose next token finds all it attends to."""
    blocks = limit // block_size
    for pool, stored in pools.items():
        if pool.window is None:
            blocks = next((i for i in range(blocks) if hashes[i] not in stored), blocks)
    windowed = [(pool.window, stored) for pool, stored in pools.items() if pool.window is not None]
    while True:
        missing = (
            i
            for window, stored in windowed
            for i in range(first_visible_block(blocks * block_size, window, block_size), blocks)
            if hashes[i] not in stored
        )
        # Every shorter prefix that includes the missing block attends to it too.
        gap = next(missing, None)
        if gap is None:
            return blocks * block_size
        blocks = gap


@dataclass(frozen=True)
class Footprint:
    """`width` sequences that each compute up to `tokens`, and share the first `shared`."""

    tokens: int
    width: int = 1
    shared: int = 0

    def peak_blocks(self, window: int | None, block_size: int, chunk_tokens: int) -> int:
        """The most blocks of one pool that they need at a time."""
        common = self.shared // block_size
        own = blocks_for(self.tokens, block_size) - common
        if window is not None:
            span = blocks_for(window - 1 + max(chunk_tokens, block_size), block_size) + 1
            if self.width * span < common + self.width * own:
                common, own = 0, span
        copied_from = 1 if self.width > 1 else 0
        return common + self.width * own + copied_from
