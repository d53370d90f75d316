"""The arrays behind one model's block tables, so that a step can read them all at once."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtransfer.layout import PoolId
from workers.core.arrays import Ints, grown

LINE_BLOCKS = 16  # changes to `block_ids` are noted in lines of this many positions

BlockCopies = dict[PoolId, Ints]  # within each pool, two rows: the sources and the destinations


class TableChanges(NamedTuple):
    """What brings a copy of a `TableStorage`'s `block_ids` up to date."""

    size: int  # the positions that it has
    positions: Ints
    block_ids: NDArray[np.int32]  # [pool, position]


class TableStorage:
    """A row of counters for each `BlockTable`, and a region of `block_ids` for its blocks.

    Regions take the place of a rectangular array, in which one long sequence would widen every row.
    """

    def __init__(self, pools: int) -> None:
        self.computed = np.zeros(0, np.int64)  # tokens whose KV is in place
        self.scheduled = np.zeros(0, np.int64)  # the same, once the steps in flight have ended
        self.writable = np.zeros(0, np.int64)  # tokens that the table has blocks for
        self.commit_at = np.zeros(0, np.int64)  # below this, `commit` only sets `computed`
        self.offsets = np.zeros(0, np.int64)  # where the table's region starts
        # With recurrent state: the block that a decoding table advances in place, and how far.
        self.head_states = np.zeros(0, np.int64)
        self.in_place_until = np.zeros(0, np.int64)
        # A table's i-th block in its p-th pool is `block_ids[p, offset + i]`.
        self._writable_ids = np.zeros((pools, 0), np.int32)
        self.block_ids = _read_only(self._writable_ids)  # so that no change goes unnoted
        self._changed_lines: dict[int, None] = {}
        # A block that the table's next chunk must first copy, as [pool, source or destination, row]
        self.copies = np.zeros((pools, 2, 0), np.int64)
        self.has_copy = np.zeros(0, np.bool_)
        self._free_rows: list[int] = []
        self._free_regions: dict[int, list[int]] = defaultdict(list)  # offsets, by size
        self._regions_end = 0

    @property
    def tables(self) -> int:
        return len(self.computed) - len(self._free_rows)

    def allocate_row(self) -> int:
        if not self._free_rows:
            old = len(self.computed)
            new = max(16, 2 * old)
            self.computed, self.scheduled = grown(self.computed, new), grown(self.scheduled, new)
            self.writable, self.commit_at = grown(self.writable, new), grown(self.commit_at, new)
            self.offsets, self.head_states = grown(self.offsets, new), grown(self.head_states, new)
            self.in_place_until = grown(self.in_place_until, new)
            self.copies, self.has_copy = grown(self.copies, new), grown(self.has_copy, new)
            self._free_rows = list(reversed(range(old, new)))
        row = self._free_rows.pop()
        self.computed[row] = self.scheduled[row] = self.writable[row] = self.commit_at[row] = 0
        return row

    def free_row(self, row: int) -> None:
        self._free_rows.append(row)

    def add_copies(self, rows: Ints, copies: NDArray[np.signedinteger]) -> None:
        """Note a copy for each table's next chunk. Each comes with a reference to its source."""
        self.copies[:, :, rows], self.has_copy[rows] = copies, True

    def take_copies(self, rows: Ints) -> Ints:
        """Remove and return these tables' copies, with the references to their sources."""
        rows = rows[self.has_copy[rows]]
        self.has_copy[rows] = False
        return self.copies[:, :, rows]

    def allocate_region(self, size: int) -> int:
        """Returns its offset. Sizes should be few, such as powers of two, so that they recur."""
        if free := self._free_regions[size]:
            return free.pop()
        offset = self._regions_end
        self._regions_end += size
        if self._regions_end > self.block_ids.shape[1]:
            self._writable_ids = grown(self._writable_ids, 2 * self._regions_end)
            self.block_ids = _read_only(self._writable_ids)
        return offset

    def free_region(self, offset: int, size: int) -> None:
        self._free_regions[size].append(offset)

    def write_block(self, pool: int, position: int, block: int) -> None:
        self._writable_ids[pool, position] = block
        self._changed_lines[position // LINE_BLOCKS] = None

    def write_blocks(self, pool: int, start: int, blocks: list[int] | NDArray[np.int32]) -> None:
        end = start + len(blocks)
        self._writable_ids[pool, start:end] = blocks
        for line in range(start // LINE_BLOCKS, -(-end // LINE_BLOCKS)):
            self._changed_lines[line] = None

    def scatter_blocks(self, pool: int, positions: Ints, blocks: NDArray[np.int32]) -> None:
        self._writable_ids[pool, positions] = blocks
        self._changed_lines.update(dict.fromkeys((positions // LINE_BLOCKS).tolist()))

    def take_changes(self) -> TableChanges:
        """All that has been written since the last call.

        Another thread may write meanwhile, for a hand-off. It notes a line after writing it, and
        this reads a line after taking its note, so a write that this misses is in the next result.
        """
        lines = [self._changed_lines.popitem()[0] for _ in range(len(self._changed_lines))]
        block_ids = self.block_ids
        starts = np.array(lines, np.int64) * LINE_BLOCKS
        positions = (starts[:, None] + np.arange(LINE_BLOCKS)).ravel()
        positions = positions[positions < block_ids.shape[1]]
        return TableChanges(block_ids.shape[1], positions, block_ids[:, positions])


def _read_only(array: NDArray[np.int32]) -> NDArray[np.int32]:
    view = array.view()
    view.flags.writeable = False
    return view
