"""One sequence's blocks, and its progress, in the cache of one model."""

from collections.abc import Iterable

import numpy as np

from kvtransfer.blocks import blocks_for
from kvtransfer.layout import BlockMap, PoolId
from workers.core.arrays import ints
from workers.core.cache.pool import BlockPool
from workers.core.cache.reuse import BlockUse
from workers.core.cache.table_storage import TableStorage


class BlockTable:
    """Holds a range of blocks in each of a model's pools, until `release`.

    Its counters and block ids live in a row of a `TableStorage`. A step advances the counters of
    all its tables together, and calls one of these methods only at the edge of a block.
    """

    __slots__ = (
        "_cached_blocks",
        "_end",
        "_firsts",
        "_offset",
        "_pools",
        "_region_size",
        "_shares_last_block",
        "_slide_at",
        "_storage",
        "_use",
        "block_size",
        "row",
        "seen_tokens",
    )

    def __init__(self, pools: list[BlockPool], storage: TableStorage, block_size: int) -> None:
        self.block_size = block_size
        self.row = storage.allocate_row()
        self.seen_tokens = 0  # that an earlier request had too, which the eviction policy weighs
        self._pools, self._storage = pools, storage
        self._firsts = [0] * len(pools)  # in each pool, it holds the blocks from here to `_end`
        self._end = 0
        self._offset = self._region_size = 0
        self._cached_blocks = 0  # the full blocks that the prefix cache has been given
        self._slide_at = 0.0  # the computed tokens at which a pool can release its first block
        self._shares_last_block = False  # with a fork's parent, so it is copied before a write
        self._use = BlockUse.EXTENDED

    @property
    def computed(self) -> int:
        return self._storage.computed.item(self.row)

    @property
    def scheduled(self) -> int:
        return self._storage.scheduled.item(self.row)

    @property
    def coming_checkpoints(self) -> list[int]:
        """The positions from `keep_checkpoints` that it has yet to cache."""
        return []

    def held_blocks(self, pool: PoolId) -> int:
        index = [own.id for own in self._pools].index(pool)
        return self._end - self._firsts[index]

    def unshared_blocks(self) -> dict[PoolId, int]:
        """The blocks that its release would make available."""
        return {
            pool.id: pool.count_unshared(self._read(index, self._firsts[index], self._end))
            for index, pool in enumerate(self._pools)
        }

    def acquire_prefix(self, hashes: list[bytes], tokens: int) -> None:
        """Start an empty table from a prefix that the cache is known to have."""
        self._use = BlockUse.SENT  # unless it goes on to grow
        self._set_end(tokens // self.block_size)
        for index, pool in enumerate(self._pools):
            first = self._firsts[index] = pool.id.spec.first_needed_block(tokens, self.block_size)
            blocks = [pool.by_hash[block_hash] for block_hash in hashes[first : self._end]]
            pool.touch(blocks)
            self._write(index, first, blocks)
        self._start_at(tokens)

    def keep_checkpoints(self, positions: Iterable[int]) -> None:
        """Take blocks for the states at these block boundaries, to cache them when it gets there.

        KV needs none, since it is cached at every boundary.
        """

    def reserve(self, hashes: list[bytes], tokens: int) -> BlockMap:
        """Hold the blocks to go on from `tokens`, and return those that a peer must fill."""
        self._storage.scheduled[self.row] = tokens
        self._use = BlockUse.PREFETCHED  # unless it goes on to grow
        self._set_end(blocks_for(tokens, self.block_size))
        empty: BlockMap = {}
        for index, pool in enumerate(self._pools):
            positions = pool.id.spec.handoff_blocks(tokens, self.block_size)
            full = range(positions.start, tokens // self.block_size)
            found = {i: pool.by_hash[hashes[i]] for i in full if hashes[i] in pool.by_hash}
            pool.touch(found.values())  # before allocating, which could evict them
            empty[pool.id] = {i: pool.allocate() for i in positions if i not in found}
            blocks = found | empty[pool.id]
            self._firsts[index] = positions.start
            self._write(index, positions.start, [blocks[i] for i in positions])
        return empty

    def reserve_handoff(self, hashes: list[bytes], tokens: int, senders_hit: int) -> BlockMap:
        """`reserve` for a sequence that will run from this table, whose peer computes the rest."""
        return self.reserve(hashes, tokens)

    def grow(self, tokens: int) -> bool:
        """Get writable blocks up to `tokens`, in every pool or in none."""
        start, end = self._end, -(-tokens // self.block_size)
        needed = end - start + self._shares_last_block
        for pool in self._pools:
            if not pool.can_allocate(needed):
                return False
        if self._shares_last_block:
            self._copy_last_block()
        self._set_end(end if end > start else start)
        storage, offset = self._storage, self._offset
        for index, pool in enumerate(self._pools):
            for position in range(offset + start, offset + end):
                storage.write_block(index, position, pool.allocate())
        self._use = BlockUse.EXTENDED
        return True

    def growth_limit(self, spared_blocks: int) -> int:
        """The tokens that it could grow to, and leave this many blocks available in each pool."""
        spare = max(0, min(pool.available for pool in self._pools) - spared_blocks)
        return (self._end - self._shares_last_block + spare) * self.block_size

    def block_map(self, start: int, end: int, handoff_tokens: int) -> BlockMap:
        """Those of the blocks from `start` to `end` that a hand-off may need."""
        block_map = {}
        for index, pool in enumerate(self._pools):
            first = max(start, pool.id.spec.handoff_blocks(handoff_tokens, self.block_size).start)
            block_map[pool.id] = dict(enumerate(self._read(index, first, end), first))
        return block_map

    def commit(self, computed: int, hashes: list[bytes]) -> None:
        """Record that KV is in place up to `computed`, and cache the blocks that are now full."""
        storage, start, end = self._storage, self._cached_blocks, computed // self.block_size
        storage.computed[self.row] = computed
        for i in range(start, end):
            parent, position = hashes[i - 1] if i else None, self._offset + i
            for index, pool in enumerate(self._pools):
                if i >= self._firsts[index]:
                    pool.cache_block(storage.block_ids.item(index, position), hashes[i], parent)
        self._cached_blocks, boundary = end, (end + 1) * self.block_size
        storage.commit_at[self.row] = boundary if boundary < self._slide_at else self._slide_at

    def roll_back(self) -> None:
        """Forget what was written past the computed tokens. No step in flight may use it."""
        computed = self._storage.scheduled[self.row] = self.computed
        end = max(p.id.spec.blocks_after_rollback(computed, self.block_size) for p in self._pools)
        for index, pool in enumerate(self._pools):
            pool.release(self._read(index, end, self._end))
        self._set_end(end)

    def slide(self) -> None:
        """Release the blocks that have left their attention window."""
        computed = self.computed
        if computed < self._slide_at:
            return
        for index, pool in enumerate(self._pools):
            first = pool.id.spec.first_needed_block(computed, self.block_size)
            if first > self._firsts[index]:
                blocks = self._read(index, self._firsts[index], first)
                pool.note_use(blocks, BlockUse.SLID)
                pool.release(blocks)
                self._firsts[index] = first
        self._update_thresholds()

    def fork(self) -> "BlockTable":
        """A table that shares these blocks, and copies a partial one before it writes there."""
        child = BlockTable(self._pools, self._storage, self.block_size)
        child._share_blocks_of(self)
        return child

    def follow_state(self, parent: "BlockTable") -> None:
        """Go on from another beam's recurrent state. `KVCacheManager.follow` exchanges the KV."""

    def release(self) -> None:
        """Release every block. The table must not be used again."""
        if self._storage.has_copy[self.row]:
            copies = self._storage.take_copies(ints(self.row))
            for pool, (sources, _) in zip(self._pools, copies.tolist(), strict=True):
                pool.release(sources)
        for index, pool in enumerate(self._pools):
            blocks = self._read(index, self._firsts[index], self._end)
            seen = max(0, self.seen_tokens // self.block_size - self._firsts[index])
            pool.note_seen(blocks[:seen])
            pool.note_use(blocks, self._use)
            pool.release(reversed(blocks))  # a prefix should outlast its continuation
        if self._region_size:
            self._storage.free_region(self._offset, self._region_size)
        self._storage.free_row(self.row)
        del self._storage

    def _read(self, pool: int, start: int, end: int) -> list[int]:
        return list(self._storage.block_ids[pool, self._offset + start : self._offset + end].data)

    def _write(self, pool: int, start: int, blocks: list[int]) -> None:
        self._storage.write_blocks(pool, self._offset + start, blocks)

    def _set_end(self, end: int) -> None:
        if end > self._region_size:
            self._move_to_region(max(8, 1 << end.bit_length()))
        self._end = end
        self._storage.writable[self.row] = (end - self._shares_last_block) * self.block_size

    def _move_to_region(self, size: int) -> None:
        storage, old = self._storage, self._offset
        storage.offsets[self.row] = new = storage.allocate_region(size)
        if self._region_size:
            for index, block_ids in enumerate(storage.block_ids):
                storage.write_blocks(index, new, block_ids[old : old + self._end])
            storage.free_region(old, self._region_size)
        self._offset, self._region_size = new, size

    def _start_at(self, tokens: int) -> None:
        self._storage.computed[self.row] = self._storage.scheduled[self.row] = tokens
        self._cached_blocks = tokens // self.block_size
        self._update_thresholds()

    def _update_thresholds(self) -> None:
        size, firsts = self.block_size, zip(self._pools, self._firsts, strict=True)
        self._slide_at = min(pool.id.spec.needed_until(first, size) for pool, first in firsts)
        self._storage.commit_at[self.row] = min((self._cached_blocks + 1) * size, self._slide_at)

    def _share_blocks_of(self, parent: "BlockTable") -> None:
        computed, size = parent.computed, self.block_size
        assert parent.scheduled == computed
        self._shares_last_block = computed % size > 0
        self._set_end(blocks_for(computed, size))
        for index, pool in enumerate(self._pools):
            first = self._firsts[index] = pool.id.spec.first_needed_block(computed, size)
            blocks = parent._read(index, first, self._end)
            pool.touch(blocks)
            self._write(index, first, blocks)
        self._start_at(computed)

    def _copy_last_block(self) -> None:
        """Replace the shared partial block with a copy, which takes over our reference to it."""
        copies = []
        for index, pool in enumerate(self._pools):
            source, destination = self._read(index, self._end - 1, self._end), [pool.allocate()]
            self._write(index, self._end - 1, destination)
            copies.append([source, destination])
        self._storage.add_copies(ints(self.row), np.array(copies))
        self._shares_last_block = False
