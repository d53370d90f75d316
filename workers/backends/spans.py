"""A batch's chunks one at a time, for the attention of trees and for the PyTorch reference."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvtransfer.blocks import blocks_for
from kvtransfer.layout import PoolId
from workers.core.arrays import offsets_of
from workers.core.scheduler.batch import Batch, PageTable
from workers.core.scheduler.tree import Tree


@dataclass(slots=True)
class Span:
    """Consecutive rows of a batch, at positions `start` to `end` of one sequence in one pool."""

    row: int  # its first
    start: int
    end: int
    first_block: int  # the index in the sequence of the first of `blocks`
    blocks: NDArray[np.int32]
    tree: Tree | None = None
    # In place of causal attention: [token, key] for the last keys. All tokens see earlier ones.
    mask: NDArray[np.bool_] | None = None

    @property
    def tokens(self) -> int:
        return self.end - self.start

    def part(self, start: int, end: int, pool: PoolId, block_size: int) -> "Span":
        """Some of its rows, with just the blocks that they read, and no tree."""
        first = pool.spec.first_needed_block(start, block_size)
        blocks = self.blocks[
            first - self.first_block : blocks_for(end, block_size) - self.first_block
        ]
        return Span(self.row + start - self.start, start, end, first, blocks)


def spans_of(batch: Batch, pool: PoolId, chunks: Iterable[int] | None = None) -> list[Span]:
    """A span for each of these chunks, or for all. A chain of drafts is left as plain rows."""
    (block_ids, offsets), (firsts, ends) = batch.pages[pool], batch.visible_blocks(pool)
    columns = batch.row_starts[:-1], batch.starts, batch.ends, firsts, ends, offsets
    entries, spans = np.stack(columns, axis=1).tolist(), []
    for chunk in range(len(batch)) if chunks is None else chunks:
        row, start, end, first, last, offset = entries[chunk]
        blocks, tree = block_ids[offset + first : offset + last], batch.trees.get(chunk)
        spans.append(
            Span(row, start, end, first, blocks, None if not tree or tree.is_chain else tree)
        )
    return spans


def batch_of(spans: list[Span], pool: PoolId, block_size: int) -> Batch:
    """The reverse, for one pool. The rows are numbered afresh."""
    columns = [(span.start, span.end, span.first_block, len(span.blocks)) for span in spans]
    starts, ends, firsts, counts = np.array(columns, np.int64).T
    pages = PageTable(
        np.concatenate([span.blocks for span in spans]), offsets_of(counts)[:-1] - firsts
    )
    trees = {index: span.tree for index, span in enumerate(spans) if span.tree}
    return Batch(block_size, starts, ends, {pool: pages}, trees)
