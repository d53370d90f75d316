"""What every transfer to this worker shares, be it a hand-off, a prefix fetch or a cache fill."""

from collections import Counter, deque
from itertools import count
from typing import Protocol

from kvtransfer.layout import Layout, PoolId
from kvtransfer.messages import Address
from kvtransfer.receiver import Receiver
from workers.core.scheduler.group import KVSource, SequenceGroup
from workers.core.scheduler.scheduler import Scheduler

DEAD_PEERS_REMEMBERED = 256


class PendingTransfer(Protocol):
    """A transfer that a group is waiting for."""

    transfer: str
    expected: dict[PoolId, int]  # blocks that it will want, and does not yet hold


class InboundTransfers:
    """The transfers that groups on this worker are waiting for, and the room that they expect."""

    def __init__(self, name: str, layout: Layout, scheduler: Scheduler, receiver: Receiver) -> None:
        self.layout = layout
        self.scheduler = scheduler
        self.receiver = receiver
        self.pending: dict[SequenceGroup, PendingTransfer] = {}
        scheduler.admission.pending_transfers = self.pending
        # A waiting group may name one. Asking it would cost the wait for its link's silence.
        self.dead_peers: deque[Address] = deque(maxlen=DEAD_PEERS_REMEMBERED)
        self.transfer_ids = (f"{name}/{number}" for number in count())

    def can_expect(self, group: SequenceGroup, demand: dict[PoolId, int]) -> bool:
        """Whether a waiting group would have room if the senders of those ahead offered first."""
        ahead = self.scheduler.waiting.ahead_of(group, self.pending)
        if len(ahead) >= self.scheduler.admission.sequences_left:
            return False
        total = Counter(demand)
        for other in ahead:
            total.update(self.pending[other].expected)
        return self.scheduler.admission.has_room(total)

    def can_expect_adapter(self, adapter: str) -> bool:
        """The same for an adapter's slot, which is taken only with the blocks.

        Two workers that held slots while each waited for the other's prefill could never go on.
        """
        expected = (group.adapter for group in self.pending)
        return not adapter or self.scheduler.adapters.has_room_for(adapter, *expected)

    def requeue(self, group: SequenceGroup, source: KVSource | None) -> None:
        del self.pending[group]
        self.scheduler.adapters.release(group)
        group.source = source
        self.scheduler.add(group)

    def abandon(self, group: SequenceGroup) -> None:
        if incoming := self.pending.pop(group, None):
            self.receiver.cancel(incoming.transfer)
