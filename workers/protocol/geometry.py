"""Arithmetic of blocks and windows, shared by the cache, the scheduler and the router."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, groupby, islice, takewhile
from operator import and_

from kvtransfer.layout import PoolId

WINDOW_PROBES = 8

# For a block's hash, one bit for each cache that has it. With a single cache, that is a bool.
Holders = Callable[[bytes], int]


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def first_visible_block(position: int, window: int | None, block_size: int) -> int:
    """The earliest block that the token at `position` attends to."""
    return 0 if window is None else max(0, position - window + 1) // block_size


def page_edges(windows: Iterable[int | None], block_size: int) -> frozenset[int]:
    """The offsets in a block at which a token may see other blocks than the one before it did."""
    return frozenset({0, *((window - 1) % block_size for window in windows if window)})


def handoff_blocks(tokens: int, window: int | None, block_size: int) -> range:
    """The blocks that a worker needs in order to go on from `tokens` computed elsewhere.

    The window is taken from the last block boundary, or a repeat of the prompt would miss there.
    """
    boundary = tokens - tokens % block_size
    return range(first_visible_block(boundary, window, block_size), blocks_for(tokens, block_size))


def longest_hit(
    hashes: list[bytes], limit: int, pools: Mapping[PoolId, Holders], block_size: int
) -> int:
    """The longest prefix, of at most `limit` tokens, whose next token finds all it attends to."""
    (tokens,) = longest_hits(hashes, limit, pools, block_size, caches=1)
    return tokens


def longest_hits(
    hashes: list[bytes],
    limit: int,
    pools: Mapping[PoolId, Holders],
    block_size: int,
    caches: int,
    stride: int = 1,
) -> dict[int, int]:
    """The same for many caches at once, each a bit. Maps each length to the caches that have it.

    With a `stride`, a gap that is shorter than that may be overlooked.
    """
    blocks = min(limit // block_size, len(hashes))
    ends = {blocks: caches}
    for pool, holders in pools.items():
        if pool.window is None:  # a model has one at most
            strides = _prefix_ends(map(holders, islice(hashes, stride - 1, blocks, stride)), caches)
            ends = {}
            for count, group in strides.items():
                start = count * stride
                rest = map(holders, hashes[start : min(start + stride, blocks)])
                ends |= {start + more: part for more, part in _prefix_ends(rest, group).items()}
    windowed = [(pool.window, holders) for pool, holders in pools.items() if pool.window]
    hits = {}
    while ends:
        caches = ends.pop(end := max(ends))
        for window, holders in windowed:
            first = first_visible_block(end * block_size, window, block_size)
            if (step := min(stride, (end - first) // WINDOW_PROBES)) > 1:
                probes = [*hashes[first:end:step], hashes[end - 1]]  # a window erodes from an end
                if reduce(and_, map(holders, probes), caches) == caches:
                    continue
            found = _prefix_ends(map(holders, hashes[first:end]), caches)
            caches = found.pop(end - first, 0)
            # Every shorter prefix that includes a missing block attends to it too.
            for count, group in found.items():
                ends[first + count] = ends.get(first + count, 0) | group
        if caches:
            hits[end * block_size] = caches
    return hits


def _prefix_ends(holders: Iterable[int], caches: int) -> dict[int, int]:
    """For each number of leading blocks, the caches that have exactly those."""
    ends: dict[int, int] = {}
    blocks = -1
    for remaining, run in groupby(takewhile(bool, accumulate(holders, and_, initial=caches))):
        if ends:
            ends[blocks] ^= remaining
        blocks += len(list(run))
        ends[blocks] = remaining
    return ends


@dataclass(frozen=True)
class Footprint:
    """`sequences` sequences that each compute up to `tokens`, and share the first `shared`."""

    tokens: int
    sequences: int = 1
    shared: int = 0
    tentative: int = 0  # the most that are written while the windows stay where they are

    def peak_blocks(self, window: int | None, block_size: int, chunk_tokens: int) -> int:
        """The most blocks of one pool that they need at a time."""
        common = self.shared // block_size
        own = blocks_for(self.tokens, block_size) - common
        if window is not None:
            ahead = max(chunk_tokens, block_size, self.tentative)
            span = blocks_for(window - 1 + ahead, block_size) + 1
            if self.sequences * span < common + self.sequences * own:
                common, own = 0, span
        copied_from = 1 if self.sequences > 1 else 0
        return common + self.sequences * own + copied_from
