"""One sequence's blocks, and its progress, in the cache of one model."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvtransfer.blocks import blocks_for
from kvtransfer.layout import Placement, PoolId
from workers.core.cache.pool import BlockPool
from workers.core.cache.reuse import BlockUse
from workers.protocol.prefix_hits import longest_hit


class Pages(NamedTuple):
    """Consecutive blocks of a sequence, starting at its `first`."""

    first: int
    blocks: "array[int]"


class BlockCopy(NamedTuple):
    pool: PoolId
    source: int
    destination: int


@dataclass(slots=True)
class _Row:
    pool: BlockPool
    first: int = 0
    blocks: "array[int]" = field(default_factory=lambda: array("i"))

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)


class BlockTable:
    def __init__(self, model: str, pools: Iterable[BlockPool], block_size: int) -> None:
        self.model = model
        self.block_size = block_size
        self.computed = 0  # tokens whose KV is in place
        self.scheduled = 0  # the same, once the steps in flight have ended
        self.seen_tokens = 0  # that an earlier request had too, which tells on eviction
        self.copies: list[BlockCopy] = []  # to be made before the next chunk is written
        self._rows = {pool.id: _Row(pool) for pool in pools}
        self._use = BlockUse.EXTENDED
        self._tail_is_borrowed = False

    def held_blocks(self, pool: PoolId) -> int:
        return len(self._rows[pool].blocks)

    def find_hit(self, hashes: list[bytes], limit: int) -> int:
        stored = {pool: row.pool.by_hash.__contains__ for pool, row in self._rows.items()}
        return longest_hit(hashes, limit, stored, self.block_size)

    def acquire_longest_prefix(self, hashes: list[bytes], limit: int) -> None:
        """Start from the longest cached prefix."""
        self.acquire_prefix(hashes, self.find_hit(hashes, limit))

    def acquire_prefix(self, hashes: list[bytes], tokens: int) -> None:
        """Start from what `find_hit` has just found."""
        self.computed = self.scheduled = tokens
        self._use = BlockUse.SENT  # unless it goes on to grow
        for pool, row in self._rows.items():
            row.first = pool.spec.first_needed_block(self.computed, self.block_size)
            visible = hashes[row.first : self.computed // self.block_size]
            row.blocks = array("i", [row.pool.by_hash[block_hash] for block_hash in visible])
            row.pool.touch(row.blocks)

    def reserve(self, hashes: list[bytes], tokens: int) -> Placement:
        """Hold the blocks to go on from `tokens`, and return those that a peer must fill."""
        self.scheduled = tokens
        self._use = BlockUse.PREFETCHED  # unless it goes on to grow
        whole_blocks = tokens // self.block_size
        empty: Placement = {}
        for pool, row in self._rows.items():
            positions = pool.spec.handoff_blocks(tokens, self.block_size)
            stored = row.pool.by_hash
            whole = range(positions.start, whole_blocks)
            found = {i: stored[hashes[i]] for i in whole if hashes[i] in stored}
            row.pool.touch(found.values())  # before allocating, which could evict them
            empty[pool] = {i: row.pool.allocate() for i in positions if i not in found}
            blocks = found | empty[pool]
            row.first, row.blocks = positions.start, array("i", [blocks[i] for i in positions])
        return empty

    def grow(self, tokens: int) -> bool:
        """Get writable blocks up to `tokens`, in every pool or in none."""
        end = blocks_for(tokens, self.block_size)
        rows = self._rows.values()
        for row in rows:
            missing = end - row.end + self._tail_is_borrowed
            if missing > 0 and missing > row.pool.available:
                return False
        for row in rows:
            if self._tail_is_borrowed:
                copy = BlockCopy(row.pool.id, row.blocks[-1], row.pool.allocate())
                row.blocks[-1] = copy.destination
                self.copies.append(copy)
            while row.end < end:
                row.blocks.append(row.pool.allocate())
        self._tail_is_borrowed, self._use = False, BlockUse.EXTENDED
        return True

    def reach(self, spared_blocks: int) -> int:
        """How far it could grow, and leave this many blocks available in each pool."""
        ends = (
            row.end - self._tail_is_borrowed + max(0, row.pool.available - spared_blocks)
            for row in self._rows.values()
        )
        return min(ends) * self.block_size

    def pages(self, start: int, end: int) -> dict[PoolId, Pages]:
        """The blocks that the tokens from `start` to `end` write or attend to."""
        last = blocks_for(end, self.block_size)
        pages = {}
        for pool, row in self._rows.items():
            first = pool.spec.first_needed_block(start, self.block_size)
            pages[pool] = Pages(first, row.blocks[first - row.first : last - row.first])
        return pages

    def placement(self, start: int, end: int, handoff_tokens: int) -> Placement:
        """Those of the blocks from `start` to `end` that a hand-off may need."""
        placement = {}
        for pool, row in self._rows.items():
            needed = pool.spec.handoff_blocks(handoff_tokens, self.block_size)
            positions = range(max(start, needed.start), end)
            placement[pool] = {i: row.blocks[i - row.first] for i in positions}
        return placement

    def commit(self, computed: int, hashes: list[bytes]) -> None:
        """Record that KV is in place up to `computed`, which makes its whole blocks reusable."""
        start, end = self.computed // self.block_size, computed // self.block_size
        self.computed = computed
        if self.copies:
            self._release_copy_sources()
        if end > start:
            for row in self._rows.values():
                for i in range(max(start, row.first), end):
                    parent = hashes[i - 1] if i else None
                    row.pool.cache_block(row.blocks[i - row.first], hashes[i], parent)

    def roll_back(self) -> None:
        """Forget what was written past the computed tokens. No step in flight may use it."""
        self.scheduled = self.computed
        for row in self._rows.values():
            kept = blocks_for(self.computed, self.block_size) - row.first
            row.pool.release(row.blocks[kept:])
            del row.blocks[kept:]

    def slide(self) -> None:
        """Let go of the blocks that have left their window."""
        for pool, row in self._rows.items():
            first = pool.spec.first_needed_block(self.computed, self.block_size)
            if first > row.first:
                row.pool.note_use(row.blocks[: first - row.first], BlockUse.SLID)
                row.pool.release(row.blocks[: first - row.first])
                del row.blocks[: first - row.first]
                row.first = first

    def fork(self) -> "BlockTable":
        """A table that shares these blocks, and copies a partial one before it writes there."""
        assert self.scheduled == self.computed
        child = BlockTable(self.model, (), self.block_size)
        child.computed = child.scheduled = self.computed
        child._tail_is_borrowed = self.computed % self.block_size > 0
        end = blocks_for(self.computed, self.block_size)
        for pool, row in self._rows.items():
            child._rows[pool] = _Row(row.pool, row.first, row.blocks[: end - row.first])
            row.pool.touch(child._rows[pool].blocks)
        child.slide()
        return child

    def release(self) -> None:
        self._release_copy_sources()
        for row in self._rows.values():
            seen = max(0, self.seen_tokens // self.block_size - row.first)
            row.pool.note_seen(row.blocks[:seen])
            row.pool.note_use(row.blocks, self._use)
            row.pool.release(reversed(row.blocks))  # a prefix should outlast its continuation
            row.first, row.blocks = 0, array("i")
        self.computed = self.scheduled = 0
        self._tail_is_borrowed, self._use = False, BlockUse.EXTENDED

    def _release_copy_sources(self) -> None:
        for copy in self.copies:
            self._rows[copy.pool].pool.release([copy.source])
        self.copies = []
