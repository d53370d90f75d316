"""Sources that put a request's prefix into this worker's cache, from a peer's or from the host's.

The request then queues again, and finds an ordinary hit. If anything fails, it finds a shorter one.
"""

import logging
from functools import partial

from kvtransfer.layout import Placement, PoolId
from kvtransfer.messages import Borrow, Done, Loan
from workers.core.cache.host_tier import HostTier
from workers.core.handoff.inbound import Inbound
from workers.core.scheduler.group import Group, KVSource

logger = logging.getLogger(__name__)


class Warmer:
    """It is itself the source of every group that may have KV in host memory."""

    only_warms = True

    def __init__(self, inbound: Inbound, host: HostTier) -> None:
        self.inbound = inbound
        self._scheduler = inbound.scheduler
        self._host = host
        self._first_missing: dict[Group, bytes] = {}  # of each group that is being warmed

    def source_for(self, group: Group, loan: Loan | None) -> KVSource | None:
        """For a group that prefills here."""
        return LoanSource(self, loan, group) if loan else self._scheduler.own_source

    def claim(self, group: Group, hit: int) -> bool:
        """False while the same blocks are coming for another, so that a burst copies them once."""
        block_hash = group.lead.hashes[hit // self._scheduler.capacity.block_size]
        if block_hash in self._first_missing.values():
            return False
        self._first_missing[group] = block_hash
        return True

    def reach(self, group: Group) -> int:
        hashes = group.lead.current_hashes(self._scheduler.capacity.block_size)
        return self._host.hit(hashes, group.reusable_tokens)

    def fetch(self, group: Group) -> bool:
        tokens, hit = self.reach(group), self._scheduler.hit(group)
        if tokens <= hit:
            group.source, group.expected_work = None, group.work_from(hit)
            return False
        if not self.claim(group, hit):
            return False
        table = self._scheduler.new_table()
        self._host.restore(table, group.lead.hashes, tokens, partial(self._on_restored, group))
        return True

    def abandon(self, group: Group) -> None:
        self._first_missing.pop(group, None)

    def _on_restored(self, group: Group) -> None:
        self.abandon(group)
        if not group.finished:
            group.source = None
            self._scheduler.add(group)


class LoanSource:
    """The `KVSource` of one group, and the `Destination` of its one transfer."""

    only_warms = True

    def __init__(self, warmer: Warmer, loan: Loan, group: Group) -> None:
        self._warmer = warmer
        self._inbound = inbound = warmer.inbound
        self.transfer = next(inbound.transfer_ids)
        self.expected: dict[PoolId, int] = {}
        self._scheduler = inbound.scheduler
        self._lender, self._tokens = loan.lender, loan.tokens
        self._group = group
        self._table = inbound.scheduler.new_table()

    def reach(self, group: Group) -> int:
        return self._tokens

    def fetch(self, group: Group) -> bool:
        inbound, scheduler = self._inbound, self._scheduler
        hit, self.expected = scheduler.hit(group), scheduler.demand(group)
        # Without room it does not wait, or it could be overtaken for ever for the sake of a saving.
        if self._tokens <= hit or not inbound.can_expect(self.expected):
            group.source = self._warmer
            return self._warmer.fetch(group)
        if not self._warmer.claim(group, hit):
            return False
        inbound.landings[group] = self
        hashes = group.lead.hashes[: self._tokens // scheduler.capacity.block_size]
        inbound.receiver.ask(self._lender, Borrow(self.transfer, inbound.layout, hashes), self)
        return True

    def abandon(self, group: Group) -> None:
        self._warmer.abandon(group)
        self._inbound.abandon(group)

    def offered(self, cached_tokens: int) -> None:
        self._tokens = cached_tokens

    def reserve(self) -> Placement | None:
        scheduler, group = self._scheduler, self._group
        is_gain = self._tokens > scheduler.hit(group)
        if not (is_gain and scheduler.has_room(scheduler.demand(group))):
            self._requeue()
            return None
        self.expected = {}
        return self._table.reserve(group.lead.hashes, self._tokens)

    def land(self, done: Done) -> None:
        self._table.commit(self._tokens, self._group.lead.hashes)
        self.release()
        self._requeue()

    def fail(self, reason: str) -> None:
        logger.info("Recomputing what %s did not lend: %s", self._lender, reason)
        self._requeue()

    def release(self) -> None:
        self._table.release()

    def _requeue(self) -> None:
        self._warmer.abandon(self._group)
        self._inbound.requeue(self._group, self._scheduler.own_source)
