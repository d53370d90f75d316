"""Sending a peer what is cached here. It computes nothing, so it never queues for a step."""

from functools import partial

from kvtransfer.messages import FetchPrefix
from kvtransfer.sender import Sender
from workers.core.cache.lower_tiers import LowerTiers
from workers.core.scheduler.scheduler import Scheduler
from workers.protocol.capacity import TARGET


class PrefixServer:
    """Answers `FetchPrefix`, after restoring what only a lower tier has."""

    def __init__(self, scheduler: Scheduler, tiers: LowerTiers, sender: Sender) -> None:
        self._scheduler, self._cache = scheduler, scheduler.caches[TARGET]
        self._tiers = tiers
        self._sender = sender

    def serve(self, fetch: FetchPrefix) -> None:
        limit = len(fetch.hashes) * self._cache.block_size
        stored = self._tiers.hit(fetch.hashes, limit)
        if stored > self._hit(fetch) and self._has_room(fetch, stored):
            table = self._cache.new_table()
            is_wanted = partial(self._sender.is_open, fetch.transfer)
            self._tiers.restore(table, fetch.hashes, stored, partial(self._send, fetch), is_wanted)
        else:
            self._send(fetch)

    def _send(self, fetch: FetchPrefix) -> None:
        transfer, sender, size = fetch.transfer, self._sender, self._cache.block_size
        if not sender.is_open(transfer):
            return
        tokens = self._hit(fetch)
        if not tokens or not self._has_room(fetch, tokens):
            sender.stop(transfer, "the sender has no room" if tokens else "it has been evicted")
            return
        table = self._cache.fetched_for(fetch.purpose).acquire_prefix(fetch.hashes, tokens)
        sender.offer(transfer, tokens)
        sender.stage(transfer, table.block_map(0, tokens // size, tokens))
        sender.finish(transfer)
        table.release()

    def _hit(self, fetch: FetchPrefix) -> int:
        cache = self._cache.fetched_for(fetch.purpose)
        return cache.find_hit(fetch.hashes, len(fetch.hashes) * cache.block_size)

    def _has_room(self, fetch: FetchPrefix, tokens: int) -> bool:
        """Whether pinning this prefix leaves room for the sequences that run here."""
        demand = {}
        for pool in self._cache.fetched_for(fetch.purpose).pools:
            positions = pool.id.spec.handoff_blocks(tokens, self._cache.block_size)
            blocks = map(pool.by_hash.get, fetch.hashes[positions.start : positions.stop])
            # Those of a running stream cost nothing, so it can leave a worker that is full.
            if unused := sum(block is None or not pool.in_use(block) for block in blocks):
                demand[pool.id] = unused
        return not demand or self._scheduler.admission.has_room(demand)
