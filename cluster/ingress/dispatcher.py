"""An ingress's decisions, with no socket or clock: requests go out, and their tokens come back.

A stream's whole state is its request and its tokens so far, and both are here. So a lost worker,
a draining one and a client that stops reading all have one answer: end the attempt, and start
another from the next token. `migrations.py` only sees to it that the KV is there first.
"""

from collections import Counter, defaultdict
from itertools import count

from msgspec.structs import replace

from cluster.ingress.drains import Drains
from cluster.ingress.migrations import Migrations
from cluster.ingress.open_request import Failure, Listener, OpenRequest
from cluster.ingress.planner import Planner, Targets
from cluster.ingress.shared_grammars import SharedGrammars
from cluster.ingress.warming import CacheWarming
from cluster.routing.forecast import RoutingRequest
from cluster.routing.router import Route, Router
from cluster.routing.view import WorkerView
from cluster.telemetry.stats import IngressStats
from cluster.telemetry.stopwatch import Stopwatch
from kvtransfer.messages import Address, PeerPrefix
from kvtransfer.outbox import Outbox
from kvtransfer.tenant import Tenant
from workers.protocol.links import Disconnected
from workers.protocol.messages import (
    CRASHES_TO_ISOLATE,
    Abort,
    CacheFilled,
    Generate,
    IsolationStarted,
    PeerLost,
    Prefixes,
    Rejected,
    ReleaseIsolation,
    Report,
    SetRole,
    Subscribe,
    ToIngress,
    WorkerInfo,
)
from workers.protocol.requests import Request


class Dispatcher:
    """Sends requests where the router says, and starts them again when a worker is lost."""

    def __init__(
        self, router: Router, recovery_timeout_s: float, targets: Targets | None = None
    ) -> None:
        self.router = router
        self.planner = Planner(router, targets) if targets else None
        self.outbox = Outbox()
        self._grammars = SharedGrammars(self.outbox)
        fill_ids = count()
        self._migrations = Migrations(router, self.outbox, fill_ids, self._restart_elsewhere)
        self._warming = CacheWarming(router, self.outbox, fill_ids)
        self._drains = Drains(router, self.outbox, self._warming)
        self.stats = IngressStats()
        # The requests that have had no token yet, by API key.
        self.unstarted = defaultdict[int, set[str]](set)
        self.unstarted_by_tenant = Counter[Tenant]()
        self.recovery_timeout_s = recovery_timeout_s
        self._now_s = 0.0
        self._streams: dict[str, OpenRequest] = {}
        self._attempts: dict[str, OpenRequest] = {}
        self._idle: dict[str, OpenRequest] = {}

    @property
    def open_requests(self) -> int:
        return len(self._streams)

    def add_worker(self, info: WorkerInfo) -> None:
        self.router.add(info)
        self.outbox.send(info.address, Subscribe())

    def remove_worker(self, address: Address) -> None:
        """Forget a worker that is known to be dead."""
        worker = self.router.workers[address]
        self.router.remove(worker)
        self._lose(worker)
        for survivor in self.router.workers:
            self.outbox.send(survivor, PeerLost(address))
        for stream in list(self._streams.values()):
            stream.crashes.on_death(address, self._now_s)
            if stream.crashes.causes_crashes:
                self._fail(stream, Failure("workers keep dying while they run this request", 500))
            elif (
                stream.crashes.is_understated
            ):  # its worker would let it run beside an isolated one
                self._interrupt(stream)
        self._restart_idle()

    def submit(self, request: Request, listener: Listener, watch: Stopwatch | None = None) -> None:
        stream = OpenRequest(request, listener, {choice: [] for choice in range(request.n)}, watch)
        self._streams[request.id] = stream
        self.unstarted[request.tenant.key].add(request.id)
        self.unstarted_by_tenant[request.tenant] += 1
        if not self._start_attempt(stream):
            stream.idle_since_s, self._idle[request.id] = self._now_s, stream

    def abort(self, request_id: str, choice: int | None = None) -> None:
        stream = self._streams.get(request_id)
        if stream is None:
            return
        if choice is None or stream.outputs.keys() == {choice}:
            self._close(stream)
        elif choice in stream.outputs:
            del stream.outputs[choice]
            stream.crashes.on_stopped(choice)
            if stream.route:
                self.outbox.send(stream.route.decode.address, Abort(stream.attempt_id, choice))

    def pause(self, request_id: str) -> None:
        """Stop generating, and free its blocks, until `resume`. Each call renews the deadline."""
        if stream := self._streams.get(request_id):
            self.stats.counts.pauses += not stream.paused
            stream.paused, stream.idle_since_s = True, self._now_s
            self._leave_queue(stream)  # it must not keep others out of the queue
            self._interrupt(stream)

    def resume(self, request_id: str) -> None:
        if (stream := self._streams.get(request_id)) and stream.paused:
            stream.paused, stream.idle_since_s = False, self._now_s
            self._start_attempt(stream)

    def on_message(self, peer: Address, message: ToIngress | Disconnected) -> None:
        worker = self.router.workers.get(peer)
        match message:
            case Report() if worker:
                self._on_report(worker, message)
            case CacheFilled():
                self._migrations.on_filled(message)
                self._warming.on_filled(message)
            case Prefixes() if worker:
                self._warming.on_prefixes(worker, message)
            case IsolationStarted() if message.request in self._attempts:
                self._attempts[message.request].crashes.on_isolation_started()
            case Rejected() if message.request in self._attempts:
                self._fail(self._attempts[message.request], Failure(message.reason, message.status))
            case Disconnected() if worker:
                self.router.on_disconnected(worker)
                self._lose(worker)
                self.outbox.send(peer, Subscribe())  # its snapshot will show that it is back
                self._restart_idle()

    def on_tick(self, now_s: float) -> None:
        self._now_s = now_s
        self.router.on_tick(now_s)
        # Every ingress plans, so that any can take over. The workers heed only one.
        for worker, role in self.planner.on_tick(now_s) if self.planner else ():
            self.outbox.send(worker.address, SetRole(role))
        self._migrations.start_those_due(self._attempts.values())
        self._restart_idle()
        self._warming.on_tick()
        self._drains.on_tick(self._attempts.values())
        for stream in list(self._idle.values()):
            if now_s - stream.idle_since_s > self.recovery_timeout_s:
                cause = "the client read nothing" if stream.paused else "no worker could go on"
                self._fail(stream, Failure(f"{cause} for {self.recovery_timeout_s:g} s"))

    def _on_report(self, worker: WorkerView, report: Report) -> None:
        if report.load.draining and not worker.reported.draining:
            self._migrations.on_drain(worker, self._attempts.values())
        self.router.on_report(worker, report)
        if (
            report.events
            and report.events.is_snapshot
            and self.router.index.is_empty(worker.index_id)
        ):
            self._warming.warm(worker)
        for notice in report.prefills:
            stream = self._attempts.get(notice.request)
            if stream and stream.watch:
                stream.watch.on_prefill(notice, self.router.now_s)
        for output in report.each_output():
            stream = self._attempts.get(output.request)
            if stream and stream.watch:
                if output.start:
                    where, decodes = worker.address.name, stream.request.DECODES
                    stream.watch.on_start(output.start, where, decodes, self.router.now_s)
                if output.samples and stream.request.DECODES:
                    stream.watch.on_tokens(output, self.router.now_s)
            if stream and stream.route and output.choice in stream.outputs:
                self.router.on_prefilled(stream.route)
                if stream.crashes.on_output(output):
                    self.outbox.send(worker.address, ReleaseIsolation(stream.attempt_id))
                stream.outputs[output.choice] += [sample.token for sample in output.samples]
                self._leave_queue(stream)
                if output.finish:
                    tokens = stream.outputs.pop(output.choice)
                    if stream.request.DECODES:
                        self.router.on_answered(len(tokens))
                    if not stream.outputs:
                        self._close(stream)
                if output.samples:  # an empty one only says that the prompt is done
                    output.request = stream.request.id
                    stream.listener(output)
        for attempt_id in report.suspended:
            if stream := self._attempts.get(attempt_id):
                self._finish_migration(stream, worker)

    def _finish_migration(self, stream: OpenRequest, source: WorkerView) -> None:
        route = self._migrations.take_route(stream)
        self.stats.counts.handovers += source.reported.draining
        self._interrupt(stream)
        if route:
            self.stats.counts.migrations += 1
            known = RoutingRequest.of(stream.request, stream.outputs).prompt_tokens - 1
            size = source.info.capacity.block_size
            route.peer_prefix = PeerPrefix(source.address, known - known % size)
            self._send_attempt(stream, route)
        else:
            self._start_attempt(stream)
        self._migrations.start_those_due(self._attempts.values())

    def _restart_elsewhere(self, stream: OpenRequest) -> None:
        self.stats.counts.handovers += 1
        self._interrupt(stream)

    def _lose(self, worker: WorkerView) -> None:
        for part in self._migrations, self._warming, self._drains:
            part.on_worker_lost(worker)
        for stream in list(self._attempts.values()):
            if stream.route and stream.route.decode is worker:
                stream.crashes.on_loss(worker.address, self._now_s)
                self.stats.counts.recoveries += 1
                if stream.watch:
                    stream.watch.timeline.recoveries += 1
                self._interrupt(stream)

    def _restart_idle(self) -> None:
        for stream in list(self._idle.values()):
            if not stream.paused:
                self._start_attempt(stream)

    def _start_attempt(self, stream: OpenRequest) -> bool:
        crashes = stream.crashes
        if self._now_s < crashes.not_before_s:
            return False
        may_split = crashes.crash_count < CRASHES_TO_ISOLATE  # or it could take two workers a try
        job = RoutingRequest.of(stream.request, stream.outputs)
        if stream.request.DECODES:
            route = self.router.place(job, may_split)
        else:
            route = self.router.place_scoring(job, stream.request.footprint)
        if route:
            self._send_attempt(stream, route)
        return route is not None

    def _send_attempt(self, stream: OpenRequest, route: Route) -> None:
        crashes = stream.crashes
        self._idle.pop(stream.request.id, None)
        self.stats.on_placed(bool(route.prefill), bool(route.peer_prefix))
        if stream.watch:
            stream.watch.on_queued(self.router.now_s)  # its echo may have run before
        stream.attempts += 1
        stream.route = route
        crashes.on_attempt(stream.outputs)
        self._attempts[stream.attempt_id] = stream
        request = self._grammars.on_attempt(route.decode.address, stream.request)
        message = Generate(
            replace(request, id=stream.attempt_id),
            {choice: list(tokens) for choice, tokens in stream.outputs.items()},
            route.prefill.address if route.prefill else None,
            crashes.crash_count,
            route.peer_prefix,
            route.seen_tokens,
            crashes.lost_a_worker,
        )
        self.outbox.send(route.decode.address, message)

    def _interrupt(self, stream: OpenRequest) -> None:
        """End the attempt of a request that stays open, and so waits for another."""
        self._end_attempt(stream)
        if stream.watch:
            stream.watch.on_queued(self.router.now_s)

    def _end_attempt(self, stream: OpenRequest) -> None:
        if route := stream.route:
            is_alive = route.decode.address in self.router.workers
            if stream.outputs and is_alive:
                self.outbox.send(route.decode.address, Abort(stream.attempt_id))
            self._grammars.on_attempt_ended(route.decode.address, stream.request, is_alive)
            self.router.on_ended(route)
            self._migrations.on_attempt_ended(stream)
            del self._attempts[stream.attempt_id]
            stream.route, stream.idle_since_s = None, self._now_s
            self._idle[stream.request.id] = stream

    def _close(self, stream: OpenRequest) -> None:
        self._end_attempt(stream)
        del self._streams[stream.request.id]
        self._idle.pop(stream.request.id, None)
        self._leave_queue(stream)

    def _leave_queue(self, stream: OpenRequest) -> None:
        tenant = stream.request.tenant
        if stream.request.id in self.unstarted[tenant.key]:
            self.unstarted[tenant.key].remove(stream.request.id)
            self.unstarted_by_tenant[tenant] -= 1
            if not self.unstarted_by_tenant[tenant]:
                del self.unstarted_by_tenant[tenant]

    def _fail(self, stream: OpenRequest, failure: Failure) -> None:
        self._close(stream)
        stream.listener(failure)
