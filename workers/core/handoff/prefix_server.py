"""Sending a peer what is cached here. It computes nothing, so it never queues for a step."""

from functools import partial

from kvtransfer.messages import Borrow
from kvtransfer.sender import Sender
from workers.core.cache.host_tier import HostTier
from workers.core.scheduler.scheduler import Scheduler
from workers.protocol.capacity import TARGET
from workers.protocol.geometry import Footprint


class Lender:
    def __init__(self, scheduler: Scheduler, host: HostTier, sender: Sender) -> None:
        self._scheduler = scheduler
        self._host = host
        self._sender = sender

    def lend(self, borrow: Borrow) -> None:
        table = self._scheduler.new_table()
        limit = len(borrow.hashes) * table.block_size
        stored = self._host.hit(borrow.hashes, limit)
        if stored > table.find_hit(borrow.hashes, limit) and self._has_room(borrow, stored):
            self._host.restore(table, borrow.hashes, stored, partial(self._send, borrow))
        else:
            self._send(borrow)

    def _send(self, borrow: Borrow) -> None:
        transfer, sender = borrow.transfer, self._sender
        if not sender.is_open(transfer):
            return
        table = self._scheduler.new_table()
        tokens = table.find_hit(borrow.hashes, len(borrow.hashes) * table.block_size)
        if not tokens or not self._has_room(borrow, tokens):
            sender.stop(transfer, "the lender has no room" if tokens else "it has been evicted")
            return
        table.take_hit(borrow.hashes, tokens)
        sender.offer(transfer, tokens)
        sender.stage(transfer, table.placement(0, tokens // table.block_size, tokens))
        sender.finish(transfer)
        table.release()

    def _has_room(self, borrow: Borrow, tokens: int) -> bool:
        """Pinned blocks cannot be evicted, and no sequence here should be preempted for a loan."""
        demand = self._scheduler.blocks_needed(TARGET, Footprint(tokens), borrow.hashes, tokens)
        return self._scheduler.has_room(demand)
