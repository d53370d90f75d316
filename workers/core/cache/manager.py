"""One model's KV cache: its pools, its prefix cache and its block tables."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from kvtransfer.blocks import Footprint
from kvtransfer.cache_specs import GENERATION_PROMPT_TOKENS
from kvtransfer.layout import PoolId
from kvtransfer.messages import FetchPurpose
from workers.core.arrays import Ints, concatenated_ranges, ints, offsets_of
from workers.core.cache.block_table import BlockTable
from workers.core.cache.pool import BlockPool
from workers.core.cache.reuse import BlockUse
from workers.core.cache.state_table import StateBlockTable
from workers.core.cache.table_storage import BlockCopies, TableStorage
from workers.protocol.prefix_hits import longest_hit


class KVCacheManager:
    """Looks up prefixes in the pools of the target or of the draft, and makes their tables."""

    def __init__(
        self,
        pools: Iterable[BlockPool],
        block_size: int,
        chunk_tokens: int,
        storage: TableStorage | None = None,
    ) -> None:
        self.pools = list(pools)
        self.paged_pools = [pool for pool in self.pools if not pool.id.spec.holds_states]
        self.states = next((pool for pool in self.pools if pool.id.spec.holds_states), None)
        assert self.paged_pools and len(self.pools) - len(self.paged_pools) <= 1
        self.block_size = block_size
        self.storage = storage or TableStorage(len(self.paged_pools))
        self.has_windows = not all(pool.id.spec.needs_whole_prefix for pool in self.pools)
        self._chunk_tokens = chunk_tokens
        self._holders = {pool.id: pool.by_hash.__contains__ for pool in self.pools}
        # The same cache as if every state were in it. No sequence can run from its tables.
        self.paged: KVCacheManager = self
        if self.states:
            self.paged = KVCacheManager(self.paged_pools, block_size, chunk_tokens, self.storage)

    def fetched_for(self, purpose: FetchPurpose) -> "KVCacheManager":
        """The part that such a fetch covers. A running stream has no cached state to send."""
        return self.paged if purpose == "migration" else self

    def new_table(self) -> BlockTable:
        """An empty table, which the caller must release."""
        if self.states:
            return StateBlockTable(self.paged_pools, self.states, self.storage, self.block_size)
        return BlockTable(self.pools, self.storage, self.block_size)

    def find_hit(self, hashes: list[bytes], limit: int) -> int:
        """The longest cached prefix of at most `limit` tokens."""
        return longest_hit(hashes, limit, self._holders, self.block_size)

    def checkpoints(
        self, hashes: list[bytes], prompt_tokens: int, hit: int, limit: int
    ) -> list[int]:
        """The positions whose states a sequence that starts from `hit` should leave cached."""
        if not self.states:
            return []
        positions = self.states.id.spec.checkpoints(prompt_tokens, self.block_size)
        # Where the KV of an earlier request outruns its states, the two have a prefix in common.
        if (shared := self.paged.find_hit(hashes, limit)) - hit > GENERATION_PROMPT_TOKENS:
            positions.append(shared)
        return positions

    def acquire_prefix(self, hashes: list[bytes], tokens: int) -> BlockTable:
        """A table that starts from a prefix that `find_hit` has just found."""
        table = self.new_table()
        table.acquire_prefix(hashes, tokens)
        return table

    def follow(
        self, tables: list[BlockTable], parents: list[BlockTable], common_blocks: Ints
    ) -> None:
        """Give each beam's table the KV of another beam, which has computed as many tokens.

        It shares the parent's full blocks after their `common_blocks`. Its partial block is its
        own already, and its next chunk first copies the parent's over that. So the cost follows
        how long ago the two parted, and not the context.
        """
        storage = self.storage
        rows, parent_rows = (ints(*[table.row for table in own]) for own in (tables, parents))
        offsets = storage.offsets[np.stack([parent_rows, rows])]  # [parent or follower, pair]
        computed = storage.computed[rows]
        full_blocks, rest = np.divmod(computed, self.block_size)
        for index, pool in enumerate(self.paged_pools):
            firsts = pool.id.spec.first_needed_blocks(computed, self.block_size)
            self._exchange(index, offsets, np.maximum(common_blocks, firsts), full_blocks)
        # [pool, source or destination, pair], for the pairs that have a partial block
        copies = storage.block_ids[:, (offsets + full_blocks)[:, rest > 0]]
        for pool, (sources, _) in zip(self.paged_pools, copies, strict=True):
            pool.touch(sources.tolist())
        storage.add_copies(rows[rest > 0], copies)
        if self.states:
            for table, parent in zip(tables, parents, strict=True):
                table.follow_state(parent)

    def take_copies(self, rows: Ints) -> BlockCopies:
        """What a step must copy before it writes to these tables. Call `release_sources` after."""
        copies = self.storage.take_copies(rows)
        pools = (pool.id for pool in self.paged_pools)
        return dict(zip(pools, copies, strict=True)) if copies.size else {}

    def release_sources(self, copies: BlockCopies) -> None:
        for pool in self.paged_pools:
            pool.release(copies[pool.id][0].tolist())

    def blocks_needed(
        self, footprint: Footprint, hashes: list[bytes], hit: int
    ) -> dict[PoolId, int]:
        """The available blocks that a request would use up, if it started from `hit` tokens."""
        needed = {}
        for pool in self.pools:
            spec = pool.id.spec
            needed[pool.id] = spec.peak_blocks(footprint, self.block_size, self._chunk_tokens)
            if spec.needs_whole_prefix:  # a window soon moves off the blocks that it shares
                blocks = map(pool.by_hash.get, hashes[: hit // self.block_size])
                needed[pool.id] -= sum(block is not None and pool.in_use(block) for block in blocks)
        return needed

    def _exchange(self, index: int, offsets: Ints, starts: Ints, ends: Ints) -> None:
        """In one pool, replace a range of each table's blocks with its parent's."""
        if not len(differing := (starts < ends).nonzero()[0]):
            return
        pool, storage = self.paged_pools[index], self.storage
        offsets, starts, ends = offsets[:, differing], starts[differing], ends[differing]
        theirs, own = (concatenated_ranges(offset + starts, offset + ends) for offset in offsets)
        shared, dropped = storage.block_ids[index, theirs], storage.block_ids[index, own].tolist()
        pool.touch(shared.tolist())
        storage.scatter_blocks(index, own, shared)
        for start, end in pairwise(offsets_of(ends - starts).tolist()):
            pool.note_use(dropped[start:end], BlockUse.EXTENDED)
        pool.release(reversed(dropped))  # a prefix should outlast its continuation
