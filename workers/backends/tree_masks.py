"""Turns a chunk that ends in a tree into small masked spans, for any kernel that takes a mask."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from kvtransfer.blocks import blocks_for
from kvtransfer.layout import PoolId
from workers.backends.spans import Span
from workers.core.scheduler.tree import ROOT, Tree

# With fewer, the prefix is read more often. With more, more scores of other paths are wasted.
MAX_MASKED_TOKENS = 128


def split_tree(
    span: Span, pool: PoolId, block_size: int, max_tokens: int = MAX_MASKED_TOKENS
) -> Iterator[Span]:
    """Spans with no tree, in order of rows. Those with a mask are good for this pool alone."""
    tree = span.tree
    assert tree
    base, first = span.end - len(tree), span.start
    # A few tokens before the tree are not worth another reading of the prefix.
    if base > first and span.tokens > max_tokens:
        yield span.part(first, base, pool, block_size)
        first = base
    for start in range(first, span.end, max_tokens):
        slots = range(start, min(start + max_tokens, span.end))
        yield _masked(span, tree, slots, pool, block_size)


def _masked(span: Span, tree: Tree, slots: range, pool: PoolId, size: int) -> Span:
    """A span for these slots, without the blocks between the prefix and their first ancestor."""
    base = span.end - len(tree)
    lowest_position = min(slots.start, base)
    queries = np.arange(slots.start, slots.stop) - base
    ranks, _, depths, tops = _lineage(tree, queries)

    first, gap = pool.spec.first_needed_block(lowest_position, size), blocks_for(base, size)
    resume, last = max(gap, (base + int(tops.min())) // size), blocks_for(slots.stop, size)
    held_from, held = span.first_block, span.blocks
    blocks = np.concatenate(
        [held[first - held_from : gap - held_from], held[resume - held_from : last - held_from]]
    )
    end = slots.stop - (first + resume - gap) * size

    masked_from = lowest_position if pool.spec.window is None else first * size
    keys = np.r_[masked_from : min(gap * size, slots.stop), resume * size : slots.stop] - base
    key_ranks, key_limits, key_depths, _ = _lineage(tree, keys)
    sees = (key_ranks <= ranks[:, None]) & (ranks[:, None] < key_limits)
    if pool.spec.window is not None:
        sees &= key_depths > depths[:, None] - pool.spec.window
    row = span.row + slots.start - span.start
    return Span(row, end - len(slots), end, 0, blocks, mask=np.ascontiguousarray(sees))


def _lineage(tree: Tree, nodes: NDArray[np.int64]) -> NDArray[np.int32]:
    """The columns of `_walk` for these nodes. Negative ones are the tokens up to the root."""
    chain = nodes[nodes < 0]
    before = np.array([chain, np.full_like(chain, len(tree)), chain + 1, chain], np.int32)
    return np.concatenate([before, _walk(tree)[:, nodes[len(chain) :]]], axis=1)


@lru_cache(maxsize=64)
def _walk(tree: Tree) -> NDArray[np.int32]:
    """Rows of each node's rank, limit, depth, and ancestor at depth 1.

    Ranks are in depth-first order, so a node is seen by those from its rank up to its limit.
    """
    sizes = [1] * len(tree)
    for node, parent in reversed(list(enumerate(tree.parents))):
        if parent != ROOT:
            sizes[parent] += sizes[node]
    ranks: list[int] = []
    tops: list[int] = []
    next_rank = {ROOT: 0}
    for node, parent in enumerate(tree.parents):
        ranks.append(next_rank[parent])
        tops.append(node if parent == ROOT else tops[parent])
        next_rank[parent] += sizes[node]
        next_rank[node] = ranks[node] + 1
    return np.array([ranks, np.add(ranks, sizes), tree.depths, tops], np.int32)
