"""Sources that put a request's prefix into this worker's cache, from a peer's or from the host's.

The request then queues again, and finds an ordinary hit. If anything fails, it finds a shorter one.
"""

import logging
from functools import partial

from kvtransfer.layout import Placement, PoolId
from kvtransfer.messages import Borrow, Loan
from workers.cache.capacity import TARGET
from workers.cache.host_tier import HostTier
from workers.handoff.inbound import Inbound
from workers.scheduling.group import Group, KVSource
from workers.scheduling.scheduler import Scheduler

logger = logging.getLogger(__name__)

# Only the first in the queue are warmed, or they would evict each other's blocks before their turn.
LOOKAHEAD = 2


def source_for(group: Group, inbound: Inbound, loan: Loan | None) -> KVSource | None:
    """For a group that prefills here."""
    return LoanSource(inbound, loan, group) if loan else inbound.scheduler.own_source


class HostSource:
    """One for all groups."""

    def __init__(self, scheduler: Scheduler, host: HostTier) -> None:
        self._scheduler = scheduler
        self._host = host

    def reach(self, group: Group) -> int:
        hashes = group.lead.current_hashes(self._scheduler.capacity.block_size)
        return self._host.hit(hashes, len(group.lead.tokens) - 1)

    def fetch(self, group: Group) -> bool:
        scheduler = self._scheduler
        if group not in scheduler.waiting[:LOOKAHEAD]:
            return False
        group.source, tokens = None, self.reach(group)
        if tokens <= scheduler.hits(group)[TARGET]:
            return False
        table = scheduler.new_tables()[TARGET]
        self._host.restore(table, group.lead.hashes, tokens, partial(self._requeue, group))
        return True

    def abandon(self, group: Group) -> None:
        pass

    def _requeue(self, group: Group) -> None:
        if not group.finished:
            self._scheduler.add(group)


class LoanSource:
    """The `KVSource` of one group, and the `Destination` of its one transfer."""

    def __init__(self, inbound: Inbound, loan: Loan, group: Group) -> None:
        self.transfer = next(inbound.transfer_ids)
        self.expected: dict[PoolId, int] = {}
        self._inbound = inbound
        self._scheduler = inbound.scheduler
        self._lender, self._tokens = loan.lender, loan.tokens
        self._group = group
        self._table = inbound.scheduler.new_tables()[TARGET]

    def reach(self, group: Group) -> int:
        return self._tokens

    def fetch(self, group: Group) -> bool:
        inbound, scheduler = self._inbound, self._scheduler
        if group not in scheduler.waiting[:LOOKAHEAD]:
            return False
        if self._tokens <= scheduler.hits(group)[TARGET]:
            group.source = None
            return False
        self.expected = scheduler.demand(group)
        if not inbound.can_expect(self.expected):
            group.source = None  # it must not be overtaken for ever for the sake of a saving
            return False
        inbound.landings[group] = self
        hashes = group.lead.hashes[: self._tokens // scheduler.capacity.block_size]
        inbound.receiver.ask(self._lender, Borrow(self.transfer, inbound.layout, hashes), self)
        return True

    def abandon(self, group: Group) -> None:
        self._inbound.abandon(group)

    def offered(self, cached_tokens: int) -> None:
        self._tokens = cached_tokens

    def reserve(self) -> Placement | None:
        scheduler, group = self._scheduler, self._group
        is_gain = self._tokens > scheduler.hits(group)[TARGET]
        if not (is_gain and scheduler.has_room(scheduler.demand(group))):
            self._requeue()
            return None
        self.expected = {}
        return self._table.reserve(group.lead.hashes, self._tokens)

    def land(self) -> None:
        self._table.commit(self._tokens, self._group.lead.hashes)
        self.release()
        self._requeue()

    def fail(self, reason: str) -> None:
        logger.info("Recomputing what %s did not lend: %s", self._lender, reason)
        self._requeue()

    def release(self) -> None:
        self._table.release()

    def _requeue(self) -> None:
        self._inbound.requeue(self._group, self._scheduler.own_source)
