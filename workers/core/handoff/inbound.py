"""Having another worker prefill a request that will decode here."""

import logging
from collections import Counter
from itertools import count
from typing import Protocol

from kvtransfer.layout import Layout, Placement, PoolId
from kvtransfer.messages import Address, Ask, Done, Loan
from kvtransfer.receiver import Receiver
from workers.core.cache.block_table import BlockTable
from workers.core.scheduler.group import Group, KVSource
from workers.core.scheduler.scheduler import Scheduler
from workers.protocol.capacity import DRAFT, TARGET

logger = logging.getLogger(__name__)

# A group that lacks room this often prefills here, where nothing can overtake it.
MAX_REFUSALS = 3


class Arrival(Protocol):
    """A transfer that a group is waiting for."""

    transfer: str
    expected: dict[PoolId, int]  # blocks that it will want, and does not yet hold


class Inbound:
    def __init__(self, name: str, layout: Layout, scheduler: Scheduler, receiver: Receiver) -> None:
        self.layout = layout
        self.scheduler = scheduler
        self.receiver = receiver
        self.landings: dict[Group, Arrival] = {}
        self.transfer_ids = (f"{name}/{number}" for number in count())

    def can_expect(self, demand: dict[PoolId, int]) -> bool:
        """Whether there would still be room if every sender already asked were to offer first."""
        if len(self.landings) + len(self.scheduler.running) >= self.scheduler.capacity.sequences:
            return False
        total = Counter(demand)
        for landing in self.landings.values():
            total.update(landing.expected)
        return self.scheduler.has_room(total)

    def requeue(self, group: Group, source: KVSource | None) -> None:
        del self.landings[group]
        group.source = source
        self.scheduler.add(group)

    def abandon(self, group: Group) -> None:
        if landing := self.landings.pop(group, None):
            self.receiver.cancel(landing.transfer)


class PeerSource:
    """The `KVSource` of a group that the router has given a prefill worker."""

    only_warms = False

    def __init__(
        self, inbound: Inbound, sender: Address, loan: Loan | None, is_suspect: bool
    ) -> None:
        self.sender = sender
        self.refusals = 0
        self._inbound = inbound
        self._loan = loan
        self._is_suspect = is_suspect

    def reach(self, group: Group) -> int:
        return len(group.lead.tokens) - 1

    def fetch(self, group: Group) -> bool:
        inbound = self._inbound
        demand = inbound.scheduler.demand(group)
        if not inbound.can_expect(demand):
            return False
        landing = inbound.landings[group] = Landing(inbound, self, group, demand)
        tokens, salt = list(group.lead.tokens), group.lead.salt
        extras = self._loan, group.seen_tokens, landing.with_draft, group.arrival.priority
        ask = Ask(landing.transfer, inbound.layout, tokens, salt, *extras, self._is_suspect)
        inbound.receiver.ask(self.sender, ask, landing)
        return True

    def abandon(self, group: Group) -> None:
        self._inbound.abandon(group)


class Landing:
    """The `Destination` of one transfer. It owns the reserved blocks until they are filled."""

    def __init__(
        self, inbound: Inbound, source: PeerSource, group: Group, expected: dict[PoolId, int]
    ) -> None:
        self.transfer = next(inbound.transfer_ids)
        self.expected = expected
        self.with_draft = group.drafter.has_room(group)
        self._inbound = inbound
        self._scheduler = inbound.scheduler
        self._source = source
        self._group = group
        self._tables: dict[str, BlockTable] = {}
        self._offered_s = 0.0

    def offered(self, cached_tokens: int) -> None:
        self._group.note_hit(cached_tokens)
        self._offered_s = self._scheduler.clock()

    def reserve(self) -> Placement | None:
        if not self._scheduler.has_room(self._scheduler.demand(self._group)):
            self._source.refusals += 1
            self._requeue(ask_again=self._source.refusals < MAX_REFUSALS)
            return None
        group, tables, lead = self._group, self._tables, self._group.lead
        self.expected, tables[TARGET] = {}, self._scheduler.new_table()
        empty = tables[TARGET].reserve(lead.hashes, len(lead.tokens) - 1)
        if self.with_draft and group.drafter.has_room(group):
            tables[DRAFT] = self._scheduler.new_table(DRAFT)
            empty |= tables[DRAFT].reserve(group.drafter.hashes(lead), len(lead.tokens) - 1)
        return empty

    def land(self, done: Done) -> None:
        group, tables = self._group, self._tables
        del self._inbound.landings[group]
        group.source = None
        group.began_s, group.prefilled_on = self._offered_s, self._source.sender.name
        group.transfer_s = done.trailing_s
        for model in done.missing:
            tables.pop(model).release()
        tables[TARGET].commit(tables[TARGET].scheduled, group.lead.hashes)
        if draft := tables.get(DRAFT):
            draft.commit(draft.scheduled, group.drafter.hashes(group.lead))
        else:
            group.drafter.attach(group, tables, may_lower=False)
        self._scheduler.start(group, tables)

    def fail(self, reason: str) -> None:
        logger.warning("Prefilling here in place of %s: %s", self._source.sender, reason)
        self._requeue(ask_again=False)

    def release(self) -> None:
        for table in self._tables.values():
            table.release()

    def _requeue(self, ask_again: bool) -> None:
        self._inbound.requeue(
            self._group, self._source if ask_again else self._scheduler.own_source
        )
