"""Warms caches: a leaving worker's best prefixes go to its peers, and shared ones to a new worker.

The workers say which prefixes are worth it, since they outlive an ingress that is updated. The
ingress knows who has what, and so where each should go.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cluster.routing.router import Router
from cluster.routing.view import WorkerView
from kvtransfer.outbox import Outbox
from workers.protocol.hashing import HASH_BYTES, split_hashes
from workers.protocol.messages import (
    CacheFilled,
    ClaimEvacuation,
    FillCache,
    HotPrefix,
    ListSharedPrefixes,
    Prefixes,
)

BUDGET = 0.5  # of a target's blocks, which keeps the better half of its own
FAILURES = 4  # that use up that budget
MAX_PEERS_ASKED = 8  # for a new worker
# The hashes that it looks at in one go, so that a long list does not stall the streams.
MAX_HASHES = 32_768
LOOK_UP_HASHES = 128  # what a look-up costs besides


class _Fill(NamedTuple):
    """The copy that is under way."""

    id: int
    target: WorkerView


@dataclass
class _Warming:
    """The prefixes that go from one leaving worker, or to one new worker, one at a time."""

    is_leaving: bool
    awaited: set[WorkerView]  # whose lists are yet to come
    queue: list[tuple[HotPrefix, WorkerView]] = field(default_factory=list)  # the best is last
    spent: Counter[WorkerView] = field(default_factory=Counter)  # blocks, by target
    fill: _Fill | None = None


class CacheWarming:
    """Runs one `_Warming` for each worker that is leaving or new."""

    def __init__(self, router: Router, outbox: Outbox, fill_ids: Iterator[int]) -> None:
        self._router, self._outbox, self._fill_ids = router, outbox, fill_ids
        self._open: dict[WorkerView, _Warming] = {}
        self._new: list[WorkerView] = []

    def __len__(self) -> int:
        return len(self._open)

    def __contains__(self, worker: WorkerView) -> bool:
        return worker in self._open

    def warm(self, new: WorkerView) -> None:
        """It begins at the next tick, by when a new ingress has heard from the peers too."""
        self._new.append(new)

    def evacuate(self, leaving: WorkerView) -> None:
        self._open.pop(leaving, None)
        if self._peers_of(leaving):
            self._ask(leaving, [leaving])

    def on_tick(self) -> None:
        new, self._new = self._new, []
        for worker in new:
            peers = [
                w for w in self._peers_of(worker) if not self._router.index.is_empty(w.index_id)
            ]
            if peers and worker.ready:
                peers.sort(key=lambda peer: peer.role != worker.role)
                self._ask(worker, peers[:MAX_PEERS_ASKED])
        for subject in list(self._open):
            self._advance(subject)

    def on_prefixes(self, holder: WorkerView, listed: Prefixes) -> None:
        for subject, warming in list(self._open.items()):
            if subject.address.name == listed.subject and holder in warming.awaited:
                warming.awaited.remove(holder)
                warming.queue += [(prefix, holder) for prefix in listed.prefixes]
                warming.queue.sort(key=lambda entry: entry[0].value)
                self._advance(subject)

    def on_filled(self, filled: CacheFilled) -> None:
        for subject, warming in list(self._open.items()):
            if (fill := warming.fill) and fill.id == filled.fill:
                warming.fill = None
                if filled.outcome != "done":
                    warming.spent[fill.target] += 1 + int(fill.target.blocks * BUDGET / FAILURES)
                self._advance(subject)

    def on_worker_lost(self, worker: WorkerView) -> None:
        self._open.pop(worker, None)
        for warming in self._open.values():
            warming.awaited.discard(worker)
            if warming.fill and warming.fill.target is worker:
                warming.fill = None

    def _peers_of(self, worker: WorkerView) -> list[WorkerView]:
        geometry, workers = worker.profile.geometry, self._router.workers.values()
        return [
            w for w in workers if w.ready and w is not worker and w.profile.geometry == geometry
        ]

    def _ask(self, subject: WorkerView, holders: list[WorkerView]) -> None:
        is_leaving = subject.reported.draining
        self._open[subject] = _Warming(is_leaving, set(holders))
        question = ClaimEvacuation() if is_leaving else ListSharedPrefixes(subject.address.name)
        for holder in holders:
            self._outbox.send(holder.address, question)

    def _advance(self, subject: WorkerView) -> None:
        warming = self._open[subject]
        targets = self._peers_of(subject) if warming.is_leaving else [subject]
        targets = [w for w in targets if w.ready and warming.spent[w] < w.blocks * BUDGET]
        budget = MAX_HASHES
        while budget > 0 and warming.queue and targets and not warming.fill:
            prefix, holder = warming.queue.pop()
            budget -= LOOK_UP_HASHES + len(prefix.hashes) // HASH_BYTES
            self._copy(warming, prefix, holder, targets)
        is_over = not targets or not (warming.queue or warming.awaited)
        if (is_over and not warming.fill) or self._router.now_s >= subject.leaves_by_s:
            del self._open[subject]

    def _copy(
        self, warming: _Warming, prefix: HotPrefix, holder: WorkerView, targets: list[WorkerView]
    ) -> None:
        """Start a fill, unless the holder has lost the prefix or a target has it already."""
        if not holder.connected:
            return
        size, hashes = holder.info.capacity.block_size, split_hashes(prefix.hashes)
        hits = self._router.index.hits(
            lambda own: hashes if own == size else [], len(hashes) * size
        )
        tokens = hits.in_memory(holder.index_id)
        best = max(hits.anywhere(w.index_id) for w in targets)
        if tokens <= best:
            return
        target = max(
            targets,
            key=lambda w: (hits.anywhere(w.index_id), w.role == holder.role, -warming.spent[w]),
        )
        blocks = (tokens - best) // size
        if blocks <= target.blocks * BUDGET:
            warming.spent[target] += blocks
            warming.fill = fill = _Fill(next(self._fill_ids), target)
            joined = b"".join(hashes[: tokens // size])
            order = FillCache(fill.id, holder.address, joined, "warming", prefix.uses)
            self._outbox.send(target.address, order)
