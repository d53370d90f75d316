"""Copies a prefix from a peer's cache into this one, for no request that is here yet.

An ingress asks for that before it migrates a stream, and to warm a cache.
"""

from collections.abc import Callable

from kvtransfer.blocks import Footprint
from kvtransfer.layout import BlockMap
from kvtransfer.messages import Done, FetchPrefix, Offer
from workers.core.cache.reuse import BlockUse
from workers.core.handoff.inbound import InboundTransfers
from workers.protocol.capacity import TARGET
from workers.protocol.hashing import split_hashes
from workers.protocol.messages import FillCache, FillOutcome

# Each transfer takes this part of a pool at most, so that those of requests get onto the link.
PIECE_SHARE = 1 / 64
MIN_MIGRATION_BLOCKS = 16
WARMING_HEADROOM = 1 / 4  # of each pool, which must stay available beside a warming


class CacheFill:
    """The `Destination` of several transfers in turn, each for a piece of the prefix."""

    def __init__(
        self, inbound: InboundTransfers, order: FillCache, then: Callable[[FillOutcome], None]
    ) -> None:
        self._inbound, self._order, self._then = inbound, order, then
        self._scheduler, self._cache = inbound.scheduler, inbound.scheduler.caches[TARGET]
        self._hashes = split_hashes(order.hashes)
        self._tokens = len(self._hashes) * self._cache.block_size
        self._is_warming = order.purpose == "warming"
        self._fetched = self._cache.fetched_for(order.purpose)
        self._reserved: BlockMap = {}
        # In each pool, the first position not yet asked for. So evictions cannot prolong it.
        self._next = dict.fromkeys((pool.id for pool in self._fetched.pools), 0)
        self._has_more = False

    def start(self) -> None:
        inbound, holder = self._inbound, self._order.holder
        if self._fetched.find_hit(self._hashes, self._tokens) == self._tokens:
            self._succeed()
        elif holder in inbound.dead_peers:
            self._then("failed")
        elif not self._has_room():
            self._then("no room")
        else:
            transfer, hashes = next(inbound.transfer_ids), list(self._hashes)
            fetch = FetchPrefix(transfer, inbound.layout, hashes, self._order.purpose)
            inbound.receiver.request(holder, fetch, self)

    def offered(self, offer: Offer) -> None:
        self._tokens = offer.cached_tokens
        del self._hashes[self._tokens // self._cache.block_size :]

    def reserve(self) -> BlockMap | None:
        if not self._has_room():
            self._then("no room")
            return None
        self._has_more = False
        for pool in self._fetched.pools:
            positions = pool.id.spec.handoff_blocks(self._tokens, self._cache.block_size)
            cached = {i: pool.by_hash.get(self._hashes[i]) for i in positions}
            lacking = [i for i in positions if cached[i] is None and i >= self._next[pool.id]]
            found = [block for block in cached.values() if block is not None]
            pool.touch(found)  # or the allocations could evict them
            most = min(pool.available, self._most_blocks(pool.blocks))
            self._reserved[pool.id] = {i: pool.allocate() for i in lacking[:most]}
            pool.release(reversed(found))
            if asked := self._reserved[pool.id]:
                self._next[pool.id] = max(asked) + 1
            self._has_more |= 0 < most < len(lacking)
        return dict(self._reserved)

    def on_received(self, done: Done) -> None:
        use = BlockUse.EXTENDED if self._is_warming else BlockUse.PREFETCHED
        for pool in self._fetched.pools:
            blocks = self._reserved[pool.id]
            for i, block in blocks.items():
                pool.cache_block(block, self._hashes[i], self._hashes[i - 1] if i else None)
            pool.note_use(blocks.values(), use)
        self.release()
        if self._has_more:
            self.start()
        else:
            self._succeed()

    def fail(self, reason: str) -> None:
        self._then("failed")

    def release(self) -> None:
        for id, blocks in self._reserved.items():
            self._scheduler.pools[id].release(reversed(blocks.values()))
        self._reserved = {}

    def _most_blocks(self, pool_blocks: int) -> int:
        least = 1 if self._is_warming else MIN_MIGRATION_BLOCKS
        return max(least, int(pool_blocks * PIECE_SHARE))

    def _has_room(self) -> bool:
        """A stream needs room to run here, or it had better stay where it is."""
        admission, pools = self._scheduler.admission, self._cache.pools
        if self._is_warming:
            return admission.has_room(
                {
                    p.id: self._most_blocks(p.blocks) + int(p.blocks * WARMING_HEADROOM)
                    for p in pools
                }
            )
        demand = self._cache.blocks_needed(Footprint(self._tokens + 1), self._hashes, self._tokens)
        pending = len(admission.pending_transfers)
        return pending < admission.sequences_left and admission.has_room(demand)

    def _succeed(self) -> None:
        if self._is_warming:  # so that it is passed on when this worker leaves in turn
            self._scheduler.hot_prefixes.add(b"".join(self._hashes), self._order.uses)
        self._then("done")
