"""Migrates running streams between workers, together with their KV.

    ingress ── FillCache ──▶ target    which fetches the blocks while the source goes on decoding
    ingress ── Suspend ────▶ source    which ends its step, and reports the last tokens
    ingress ── Generate ───▶ target    which fetches the blocks that were filled meanwhile

On the workers, those are `handoff/cache_fill.py`, `suspensions.py` and `handoff/prefetch.py` in
`workers/core/`, and `handoff/prefix_server.py` answers both fetches.

Each fetch only fills a cache, so whatever fails, the target computes what it lacks.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Reversible
from dataclasses import dataclass
from math import inf

from cluster.ingress.open_request import OpenRequest
from cluster.routing.forecast import RoutingRequest
from cluster.routing.router import Route, Router
from cluster.routing.view import WorkerView
from kvtransfer.outbox import Outbox
from workers.protocol.messages import CacheFilled, FillCache, Suspend
from workers.protocol.requests import BeamRequest

MIGRATIONS_AT_ONCE = 4  # from one worker, whose link they share with the streams that are switching
RETRY_S = 0.5  # after no worker had room
RETRY_S_PER_TOKEN = 5e-5  # more, since each try hashes the stream on the event loop
RETRY_AFTER_FAILURE_S = 30.0


@dataclass
class _Migration:
    """A stream's route on its next worker, which counts towards that worker's load already."""

    route: Route
    fill: int


class Migrations:
    """Decides which streams migrate and where, and sees their KV there.

    A stream leaves a worker that is draining, that now prefills, or that is about to preempt.
    `restart` starts a stream afresh wherever the router says, which only a drain is reason for.
    """

    def __init__(
        self,
        router: Router,
        outbox: Outbox,
        fill_ids: Iterator[int],
        restart: Callable[[OpenRequest], None],
    ) -> None:
        self._router, self._outbox, self._fill_ids = router, outbox, fill_ids
        self._restart = restart
        self._migrations: dict[OpenRequest, _Migration] = {}
        self._suspending: set[OpenRequest] = set()

    def __len__(self) -> int:
        return len(self._migrations) + len(self._suspending)

    def start_those_due(self, streams: Reversible[OpenRequest]) -> None:
        """`streams` are those that run, oldest first. A worker would preempt the youngest."""
        for stream, migration in list(self._migrations.items()):
            if not migration.route.decode.ready:
                self._cancel(stream)
        allowed = self._allowed_starts()
        for stream in list(reversed(streams)) if allowed else ():
            source = stream.route and stream.route.decode
            if not source or allowed[source] <= 0 or self._router.now_s < stream.next_migration_s:
                continue
            if stream not in self._migrations and stream not in self._suspending:
                allowed[source] -= self._start(stream, source)

    def on_drain(self, worker: WorkerView, streams: Iterable[OpenRequest]) -> None:
        """Whatever failed before, its streams must now leave."""
        for stream in streams:
            if stream.route and stream.route.decode is worker:
                stream.next_migration_s = -inf

    def on_filled(self, filled: CacheFilled) -> None:
        waiting = (s for s, migration in self._migrations.items() if migration.fill == filled.fill)
        stream = next(waiting, None)
        if not (stream and stream.route):
            return
        source, now_s = stream.route.decode, self._router.now_s
        if filled.outcome == "done":
            self._suspending.add(stream)
            self._outbox.send(source.address, Suspend(stream.attempt_id))
            return
        self._cancel(stream)
        has_failed = filled.outcome == "failed"
        if source.reported.draining and (has_failed or now_s >= source.leaves_by_s):
            self._restart(stream)
        else:
            retry_s = RETRY_S + RETRY_S_PER_TOKEN * len(stream.request.prompt)
            retry_s = RETRY_AFTER_FAILURE_S if has_failed else retry_s
            stream.next_migration_s = min(now_s + retry_s, source.leaves_by_s)

    def take_route(self, stream: OpenRequest) -> Route | None:
        """The route of a stream that has been suspended, unless its target has gone meanwhile."""
        migration = self._migrations.get(stream)
        if not (migration and migration.route.decode.ready):
            return None
        return self._migrations.pop(stream).route

    def on_attempt_ended(self, stream: OpenRequest) -> None:
        self._suspending.discard(stream)
        if stream in self._migrations:
            self._cancel(stream)

    def on_worker_lost(self, worker: WorkerView) -> None:
        """Its answer to a `FillCache` may never come."""
        for stream, migration in list(self._migrations.items()):
            if migration.route.decode is worker:
                self._cancel(stream)

    def _cancel(self, stream: OpenRequest) -> None:
        self._router.on_ended(self._migrations.pop(stream).route)

    def _allowed_starts(self) -> Counter[WorkerView]:
        """How many more may start from each worker that streams should leave."""
        allowed = Counter[WorkerView]()
        workers = [w for w in self._router.workers.values() if w.connected]
        has_target = any(w.role == "decode" and w.ready and w.has_spare_room(0) for w in workers)
        for worker in workers:
            has_streams_to_shed = has_target and worker.role == "prefill" and worker.sequences
            if worker.reported.draining or has_streams_to_shed:
                allowed[worker] = MIGRATIONS_AT_ONCE
            elif has_target and worker.is_short_of_blocks:
                allowed[worker] = 1
        allowed.subtract(stream.route.decode for stream in self._migrations if stream.route)
        return +allowed

    def _start(self, stream: OpenRequest, source: WorkerView) -> bool:
        request, is_draining = stream.request, source.reported.draining
        if not _can_migrate(stream):
            if is_draining and self._router.decoders(request.footprint, request.prompt.adapter):
                self._restart(stream)
            return False
        if request.n > 1 and not is_draining:  # only their prompt would be copied
            return False
        job = RoutingRequest.of(request, stream.outputs)
        if not (route := self._router.place_migration(job, source)):
            stream.next_migration_s = self._router.now_s + RETRY_S
            return False
        self._migrations[stream] = migration = _Migration(route, next(self._fill_ids))
        size = source.info.capacity.block_size
        hashes = b"".join(job.hashes(size)[: (job.prompt_tokens - 1) // size])
        fill = FillCache(migration.fill, source.address, hashes, "migration")
        self._outbox.send(route.decode.address, fill)
        return True


def _can_migrate(stream: OpenRequest) -> bool:
    """Whether a stream can migrate with its KV.

    Beams start again from the prompt, and one that may kill workers stays apart from others.
    """
    request, crashes = stream.request, stream.crashes
    is_stream = request.DECODES and not isinstance(request, BeamRequest)
    is_suspect = crashes.crash_count or crashes.lost_a_worker
    return bool(stream.route and stream.route.is_prefilled and is_stream and not is_suspect)
