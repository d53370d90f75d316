"""Sources that put a request's prefix into this worker's cache, from a peer's or a lower tier.

The request then queues again, and finds an ordinary hit. If anything fails, it finds a shorter one.
Only the target's cache is filled, so a small draft pool cannot limit the hit.
"""

import logging
from functools import partial

from kvtransfer.layout import BlockMap, PoolId
from kvtransfer.messages import Done, FetchPrefix, Offer, PeerPrefix
from workers.core.cache.block_table import BlockTable
from workers.core.cache.lower_tiers import LowerTiers
from workers.core.handoff.inbound import InboundTransfers
from workers.core.scheduler.group import KVSource, SequenceGroup
from workers.protocol.capacity import TARGET

logger = logging.getLogger(__name__)


class Prefetcher:
    """Chooses a group's prefetch source, and is itself the source that restores from a tier."""

    only_prefetches = True

    def __init__(self, inbound: InboundTransfers, tiers: LowerTiers) -> None:
        self.inbound = inbound
        self._scheduler = inbound.scheduler
        self._tiers = tiers
        self._first_missing: dict[SequenceGroup, bytes] = {}  # of each that is being served
        self._awaited: dict[SequenceGroup, bytes] = {}  # of each that lacks the same block

    def source_for(self, group: SequenceGroup, peer_prefix: PeerPrefix | None) -> KVSource | None:
        """The source of a group that prefills here."""
        return (
            PeerPrefixSource(self, peer_prefix, group)
            if peer_prefix
            else self._scheduler.tier_source
        )

    def claim(self, group: SequenceGroup, hit: int) -> bool:
        """False while the same blocks are coming for another, so that a burst copies them once."""
        block_hash = group.lead.hashes[hit // self._scheduler.capacity.block_size]
        if block_hash in self._first_missing.values():
            self._awaited[group] = block_hash
            return False
        self._first_missing[group] = block_hash
        return True

    def is_waiting(self, group: SequenceGroup) -> bool:
        if group in self._awaited and self._awaited[group] not in self._first_missing.values():
            del self._awaited[group]
        return group in self._awaited

    def expected_tokens(self, group: SequenceGroup) -> int:
        hashes = group.lead.current_hashes(self._scheduler.capacity.block_size)
        return self._tiers.hit(hashes, group.reusable_tokens)

    def fetch(self, group: SequenceGroup) -> bool:
        tokens, hit = self.expected_tokens(group), self._scheduler.admission.hit(group)
        if tokens <= hit:
            group.source = None
            self._scheduler.waiting.expect(group, group.work_from(hit))
            return False
        if not self.claim(group, hit):
            return False
        table = self._scheduler.caches[TARGET].new_table()
        then = partial(self._on_restored, group)
        self._tiers.restore(table, group.lead.hashes, tokens, then, lambda: not group.finished)
        return True

    def abandon(self, group: SequenceGroup) -> None:
        self._first_missing.pop(group, None)
        self._awaited.pop(group, None)

    def _on_restored(self, group: SequenceGroup) -> None:
        self.abandon(group)
        if not group.finished:
            group.source = None
            self._scheduler.add(group)


class PeerPrefixSource:
    """Fetches one group's prefix from a peer, as its `KVSource` and the `Destination`."""

    only_prefetches = True

    def __init__(
        self, prefetcher: Prefetcher, peer_prefix: PeerPrefix, group: SequenceGroup
    ) -> None:
        self._prefetcher = prefetcher
        self._inbound = inbound = prefetcher.inbound
        self.transfer = next(inbound.transfer_ids)
        self.expected: dict[PoolId, int] = {}
        self._scheduler = inbound.scheduler
        self._holder, self._tokens = peer_prefix.holder, peer_prefix.tokens
        self._group = group
        self._table: BlockTable | None = None

    def expected_tokens(self, group: SequenceGroup) -> int:
        return self._tokens

    def is_waiting(self, group: SequenceGroup) -> bool:
        return self._prefetcher.is_waiting(group)

    def fetch(self, group: SequenceGroup) -> bool:
        inbound, scheduler = self._inbound, self._scheduler
        hit, self.expected = scheduler.admission.hit(group), scheduler.admission.demand(group)
        # Without room it does not wait, or it could be overtaken for ever for the sake of a saving.
        is_gain = self._tokens > hit and self._holder not in inbound.dead_peers
        if not is_gain or not inbound.can_expect(group, self.expected):
            group.source = self._prefetcher
            return self._prefetcher.fetch(group)
        if not self._prefetcher.claim(group, hit):
            return False
        inbound.pending[group] = self
        hashes = group.lead.hashes[: self._tokens // scheduler.capacity.block_size]
        inbound.receiver.request(
            self._holder, FetchPrefix(self.transfer, inbound.layout, hashes), self
        )
        return True

    def abandon(self, group: SequenceGroup) -> None:
        self._prefetcher.abandon(group)
        self._inbound.abandon(group)

    def offered(self, offer: Offer) -> None:
        self._tokens = offer.cached_tokens

    def reserve(self) -> BlockMap | None:
        scheduler, group = self._scheduler, self._group
        is_gain = self._tokens > scheduler.admission.hit(group)
        if not (is_gain and scheduler.admission.has_room(scheduler.admission.demand(group))):
            self._requeue()
            return None
        self.expected = {}
        self._table = scheduler.caches[TARGET].new_table()
        return self._table.reserve(group.lead.hashes, self._tokens)

    def on_received(self, done: Done) -> None:
        assert self._table
        self._table.commit(self._tokens, self._group.lead.hashes)
        self.release()
        self._requeue()

    def fail(self, reason: str) -> None:
        logger.info("Recomputing what %s did not send: %s", self._holder, reason)
        self._requeue()

    def release(self) -> None:
        if self._table:
            self._table.release()
            self._table = None

    def _requeue(self) -> None:
        self._prefetcher.abandon(self._group)
        self._inbound.requeue(self._group, self._scheduler.tier_source)
