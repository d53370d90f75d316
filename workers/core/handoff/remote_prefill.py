"""The decode worker's end of a hand-off: another worker prefills, and this one receives."""

import logging

from kvtransfer.layout import BlockMap, PoolId
from kvtransfer.messages import Address, Done, Offer, PeerPrefix, RequestPrefill
from workers.core.cache.block_table import BlockTable
from workers.core.handoff.inbound import InboundTransfers
from workers.core.scheduler.group import SequenceGroup
from workers.protocol.capacity import DRAFT, TARGET

logger = logging.getLogger(__name__)

# A group that lacks room this often prefills here, where nothing can overtake it.
MAX_REFUSALS = 3


class RemotePrefillSource:
    """The `KVSource` of a group that the router has given a prefill worker."""

    only_prefetches = False

    def __init__(
        self,
        inbound: InboundTransfers,
        sender: Address,
        peer_prefix: PeerPrefix | None,
        lost_a_worker: bool,
    ) -> None:
        self.sender = sender
        self.refusals = 0
        self._inbound = inbound
        self._peer_prefix = peer_prefix
        self._lost_a_worker = lost_a_worker

    def expected_tokens(self, group: SequenceGroup) -> int:
        return len(group.lead.tokens) - 1

    def is_waiting(self, group: SequenceGroup) -> bool:
        return False

    def fetch(self, group: SequenceGroup) -> bool:
        inbound = self._inbound
        if self.sender in inbound.dead_peers:
            inbound.scheduler.prefill_here(group)
            return False
        demand = inbound.scheduler.admission.estimated_demand(group)
        if not (inbound.can_expect(group, demand) and inbound.can_expect_adapter(group.adapter)):
            return False
        incoming = inbound.pending[group] = IncomingPrefill(inbound, self, group, demand)
        prompt = group.lead.prompt.with_tokens(list(group.lead.tokens))
        request = RequestPrefill(
            incoming.transfer,
            inbound.layout,
            prompt,
            self._peer_prefix,
            group.seen_tokens,
            incoming.with_draft,
            group.queue_position.priority,
            self._lost_a_worker,
            group.tenant,
        )
        inbound.receiver.request(self.sender, request, incoming)
        inbound.scheduler.shares.charge_prompt(group, group.seen_tokens)
        return True

    def abandon(self, group: SequenceGroup) -> None:
        self._inbound.abandon(group)


class IncomingPrefill:
    """The `Destination` of one transfer. It owns the reserved blocks until they are filled."""

    def __init__(
        self,
        inbound: InboundTransfers,
        source: RemotePrefillSource,
        group: SequenceGroup,
        expected: dict[PoolId, int],
    ) -> None:
        self.transfer = next(inbound.transfer_ids)
        self.expected = expected
        self.with_draft = inbound.scheduler.drafts.should_attach(group)
        self._inbound = inbound
        self._scheduler = inbound.scheduler
        self._source = source
        self._group = group
        self._tables: dict[str, BlockTable] = {}
        self._began_s = 0.0
        self._senders_hit = 0

    def offered(self, offer: Offer) -> None:
        self._senders_hit = offer.cached_tokens
        self._group.note_hit(offer.cached_tokens)
        self._began_s = self._scheduler.clock() - offer.held_s

    def reserve(self) -> BlockMap | None:
        group, tables, lead = self._group, self._tables, self._group.lead
        admission, adapters = self._scheduler.admission, self._scheduler.adapters
        if not (
            adapters.has_room_for(group.adapter) and admission.has_room(admission.demand(group))
        ):
            self._source.refusals += 1
            self._requeue(ask_again=self._source.refusals < MAX_REFUSALS)
            return None
        adapters.acquire(group, group.adapter)
        self.expected, tables[TARGET] = {}, self._scheduler.caches[TARGET].new_table()
        empty = tables[TARGET].reserve_handoff(lead.hashes, len(lead.tokens) - 1, self._senders_hit)
        if self.with_draft and self._scheduler.drafts.should_attach(group):
            tables[DRAFT] = self._scheduler.caches[DRAFT].new_table()
            empty |= tables[DRAFT].reserve(
                self._scheduler.drafts.hashes(lead), len(lead.tokens) - 1
            )
        group.on_prefill_began(self._source.sender.name, self._scheduler.clock() - self._began_s)
        return empty

    def on_received(self, done: Done) -> None:
        group, tables = self._group, self._tables
        del self._inbound.pending[group]
        group.source = None
        group.began_s, group.prefilled_on = self._began_s, self._source.sender.name
        group.transfer_s = done.trailing_s
        for model in done.missing:
            tables.pop(model).release()
        tables[TARGET].commit(tables[TARGET].scheduled, group.lead.hashes)
        if draft := tables.get(DRAFT):
            draft.commit(draft.scheduled, self._scheduler.drafts.hashes(group.lead))
        elif group.uses_drafts:
            self._scheduler.drafts.attach(group, tables, may_lower=False)
        self._scheduler.start(group, tables)

    def fail(self, reason: str) -> None:
        logger.warning("Prefilling here in place of %s: %s", self._source.sender, reason)
        self._group.on_prefill_failed()
        self._requeue(ask_again=False)

    def release(self) -> None:
        for table in self._tables.values():
            table.release()
        self._tables = {}

    def _requeue(self, ask_again: bool) -> None:
        self._inbound.requeue(
            self._group, self._source if ask_again else self._scheduler.tier_source
        )
