"""An ingress's decisions, with no socket or clock: requests go out, and their tokens come back."""

from collections.abc import Callable
from dataclasses import dataclass

from cluster.routing.router import Route, Router, WorkerView
from kvtransfer.messages import Address
from kvtransfer.transport import Outbox
from workers.protocol import (
    Abort,
    Generate,
    PeerLost,
    Rejected,
    Report,
    Subscribe,
    ToIngress,
    WorkerInfo,
)
from workers.request import Output, Request


@dataclass(frozen=True)
class Failure:
    """The request has ended unfinished, through no fault of the client's."""

    reason: str


Listener = Callable[[Output | Failure], None]


@dataclass
class _Open:
    route: Route
    listener: Listener
    choices: set[int]


class Dispatcher:
    def __init__(self, router: Router) -> None:
        self.router = router
        self.outbox = Outbox()
        self._open: dict[str, _Open] = {}

    def add_worker(self, info: WorkerInfo) -> None:
        self.router.workers[info.address] = WorkerView(info)
        self.outbox.send(info.address, Subscribe())

    def remove_worker(self, address: Address) -> None:
        lost = self.router.workers.pop(address)
        for survivor in self.router.workers:
            self.outbox.send(survivor, PeerLost(address))
        for request_id, entry in list(self._open.items()):
            if entry.route.decode is lost:
                self._fail(request_id, f"worker {address.name} was lost")

    def submit(self, request: Request, listener: Listener) -> None:
        route = self.router.place(request)
        if route is None:
            listener(Failure("no decode worker is ready"))
            return
        self._open[request.id] = _Open(route, listener, set(range(request.n)))
        prefill_on = route.prefill.info.address if route.prefill else None
        self.outbox.send(route.decode.info.address, Generate(request, prefill_on))

    def abort(self, request_id: str, choice: int | None = None) -> None:
        if entry := self._open.get(request_id):
            self.outbox.send(entry.route.decode.info.address, Abort(request_id, choice))
            self._close_choices(request_id, entry.choices if choice is None else {choice})

    def on_message(self, peer: Address, message: ToIngress) -> None:
        worker = self.router.workers.get(peer)
        match message:
            case Report() if worker:
                self._on_report(worker, message)
            case Rejected() if message.request in self._open:
                self._fail(message.request, message.reason)

    def _on_report(self, worker: WorkerView, report: Report) -> None:
        worker.reported = report.load
        if report.events and not worker.index.apply(report.events):
            self.outbox.send(worker.info.address, Subscribe())
        for output in report.outputs:
            entry = self._open.get(output.request)
            if entry and output.choice in entry.choices:
                entry.route.on_prefilled()
                if output.finish:
                    self._close_choices(output.request, {output.choice})
                entry.listener(output)

    def _fail(self, request_id: str, reason: str) -> None:
        entry = self._open[request_id]
        self._close_choices(request_id, entry.choices)
        entry.listener(Failure(reason))

    def _close_choices(self, request_id: str, choices: set[int]) -> None:
        entry = self._open[request_id]
        entry.choices -= choices
        if not entry.choices:
            entry.route.on_ended()
            del self._open[request_id]
