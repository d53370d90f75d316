"""One model's KV cache: its pools, its prefix cache and its block tables."""

from collections.abc import Iterable

from kvtransfer.blocks import Footprint
from kvtransfer.cache_specs import GENERATION_PROMPT_TOKENS
from kvtransfer.layout import PoolId
from kvtransfer.messages import FetchPurpose
from workers.core.cache.block_table import BlockTable
from workers.core.cache.pool import BlockPool
from workers.core.cache.state_table import StateBlockTable
from workers.core.cache.table_storage import TableStorage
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
        """The part that such a fetch covers. A running stream has no cached state to move."""
        return self.paged if purpose == "move" else self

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
