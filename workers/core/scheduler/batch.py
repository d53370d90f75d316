"""The input of one forward pass: a chunk of each of many sequences, as arrays."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtransfer.layout import PoolId
from workers.core.arrays import Ints, concatenated_ranges, offsets_of
from workers.core.cache.table_storage import BlockCopies, TableStorage
from workers.core.scheduler.tree import Tree


class PageTable(NamedTuple):
    """One pool's blocks. The j-th block of chunk i's sequence is `block_ids[offsets[i] + j]`."""

    block_ids: NDArray[np.int32]
    offsets: Ints


class Shifts(NamedTuple):
    """Moves each chunk on by the drafts that its sequence accepts in the step before.

    Only the device knows how many that is when this step is launched.
    """

    sources: Ints  # the sequence's root among that step's sampled rows, or -1 if it has no drafts
    limits: Ints  # how many drafts it has there


class StateBlocks(NamedTuple):
    """The blocks of recurrent state that each chunk reads and writes, or `NO_STATE`.

    A chunk may write the block that it starts from, but none that another chunk uses.
    """

    sources: Ints
    # For the state before its tree, if it has one, or else before its drafts. Those leave none.
    destinations: Ints
    drafts: Ints
    inner: dict[int, dict[int, int]]  # by chunk: the blocks for earlier states, by position


class BatchAdapters(NamedTuple):
    """The LoRA adapters of a batch's chunks."""

    slots: Ints  # for each chunk, its adapter's slot on the device, or `NO_ADAPTER`
    loaded: tuple[str, ...]  # the digest of the adapter that each slot must hold


@dataclass
class Batch:
    """Chunk i computes the cache positions from `starts[i]` to `ends[i]`, a row for each.

    The page tables are views of the scheduler's own, and so are valid only until it runs again.
    """

    block_size: int
    starts: Ints
    ends: Ints
    pages: dict[PoolId, PageTable]
    # By chunk: the shape of its last rows, unless each follows the one before.
    trees: dict[int, Tree] = field(default_factory=dict)
    copies: BlockCopies = field(default_factory=dict)  # to be made before any row is written
    # For each chunk, the leading rows that only fill the cache, whose states may be skipped.
    unread: Ints | None = None
    shifts: Shifts | None = None  # with these, all positions are those if no draft is accepted
    states: StateBlocks | None = None  # if the model has any. `pages` lacks their pool.
    adapters: BatchAdapters | None = None  # in the target's steps, if the worker has any
    storage: TableStorage | None = None  # if `pages` are the rows of its `block_ids`, in order

    def __post_init__(self) -> None:
        self.row_starts = offsets_of(self.ends - self.starts)  # of each chunk, and then the end
        self.num_rows: int = self.row_starts.item(-1)
        self.only_decodes = self.num_rows == len(self.starts)

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def cache_positions(self) -> Ints:
        """Where in its sequence's blocks each row's KV goes."""
        return self.starts if self.only_decodes else concatenated_ranges(self.starts, self.ends)

    def positions(self) -> Ints:
        """Each row's position for the model. A node of a tree stands just after its parent."""
        if not self.trees:
            return self.cache_positions
        positions = concatenated_ranges(self.starts, self.ends)
        for index, tree in self.trees.items():
            end, root = self.row_starts[index + 1], self.ends[index] - len(tree) - 1
            positions[end - len(tree) : end] = np.add(tree.depths, root)
        return positions

    def slot_mapping(self, pool: PoolId) -> Ints:
        """Two rows: the block that each token's KV goes to, and its offset there."""
        block_ids, offsets = self.pages[pool]
        if not self.only_decodes:
            offsets = offsets.repeat(self.ends - self.starts)
        mapping = np.empty((2, len(offsets)), np.int64)
        np.divmod(self.cache_positions, self.block_size, mapping[0], mapping[1])
        mapping[0] = block_ids[offsets + mapping[0]]
        return mapping

    def visible_blocks(self, pool: PoolId) -> tuple[Ints, Ints]:
        """For each chunk, the first block that it may read in this pool, and the end of those."""
        size, ends = self.block_size, self.ends + self.shifts.limits if self.shifts else self.ends
        return pool.spec.first_needed_blocks(self.starts, size), (ends + size - 1) // size

    def page_indices(self, pool: PoolId) -> tuple[Ints, NDArray[np.int32]]:
        """The visible blocks in compressed-row form: where each chunk's start, and their ids."""
        (block_ids, offsets), (firsts, ends) = self.pages[pool], self.visible_blocks(pool)
        return offsets_of(ends - firsts), block_ids[
            concatenated_ranges(offsets + firsts, offsets + ends)
        ]

    def select(self, chunks: Ints, starts: Ints, ends: Ints) -> "Batch":
        """A batch of other positions in the sequences of these chunks, which have the blocks."""
        pages = {
            pool: PageTable(ids, offsets[chunks]) for pool, (ids, offsets) in self.pages.items()
        }
        batch = Batch(self.block_size, starts, ends, pages)
        if self.shifts and self.shifts.limits[chunks].any():
            batch.shifts = Shifts(*(column[chunks] for column in self.shifts))
        return batch

    def shifted(self, accepted: Ints) -> "Batch":
        """The exact batch, given the drafts accepted after each sampled row of the step before."""
        assert self.shifts
        distances = np.where(self.shifts.sources < 0, 0, accepted[self.shifts.sources])
        return replace(
            self, starts=self.starts + distances, ends=self.ends + distances, shifts=None
        )

    def compact(self) -> "Batch":
        """A copy with only the blocks that it reads, which can be kept, or sent to another rank."""
        pages = {}
        for pool in self.pages:
            starts, block_ids = self.page_indices(pool)
            pages[pool] = PageTable(block_ids, starts[:-1] - self.visible_blocks(pool)[0])
        return replace(self, pages=pages, storage=None)
