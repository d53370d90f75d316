"""Sending a peer what is cached here. It computes nothing, so it never queues for a step."""

from functools import partial

from kvtransfer.blocks import Footprint
from kvtransfer.messages import FetchPrefix
from kvtransfer.sender import Sender
from workers.core.cache.host_tier import HostTier
from workers.core.scheduler.scheduler import Scheduler
from workers.protocol.capacity import TARGET


class PrefixServer:
    def __init__(self, scheduler: Scheduler, host: HostTier, sender: Sender) -> None:
        self._scheduler = scheduler
        self._host = host
        self._sender = sender

    def serve(self, fetch: FetchPrefix) -> None:
        table = self._scheduler.new_table()
        limit = len(fetch.hashes) * table.block_size
        stored = self._host.hit(fetch.hashes, limit)
        if stored > table.find_hit(fetch.hashes, limit) and self._has_room(fetch, stored):
            self._host.restore(table, fetch.hashes, stored, partial(self._send, fetch))
        else:
            self._send(fetch)

    def _send(self, fetch: FetchPrefix) -> None:
        transfer, sender = fetch.transfer, self._sender
        if not sender.is_open(transfer):
            return
        table = self._scheduler.new_table()
        tokens = table.find_hit(fetch.hashes, len(fetch.hashes) * table.block_size)
        if not tokens or not self._has_room(fetch, tokens):
            sender.stop(transfer, "the lender has no room" if tokens else "it has been evicted")
            return
        table.acquire_longest_prefix(fetch.hashes, tokens)
        sender.offer(transfer, tokens)
        sender.stage(transfer, table.placement(0, tokens // table.block_size, tokens))
        sender.finish(transfer)
        table.release()

    def _has_room(self, fetch: FetchPrefix, tokens: int) -> bool:
        """Pinned blocks cannot be evicted, and no sequence here should be preempted for a loan."""
        demand = self._scheduler.blocks_needed(TARGET, Footprint(tokens), fetch.hashes, tokens)
        return self._scheduler.has_room(demand)
