"""An ingress's part in a worker's drain, once its streams have left: the cache, then dismissal."""

from collections.abc import Iterable

from cluster.ingress.open_request import OpenRequest
from cluster.ingress.warming import CacheWarming
from cluster.routing.router import Router
from cluster.routing.view import WorkerView
from kvtransfer.outbox import Outbox
from workers.protocol.messages import Dismiss

# For the requests that were told to fetch from it. One that waits longer for its turn recomputes.
LAST_FETCHES_S = 5.0


class Drains:
    """Evacuates each draining worker's cache, retires it from routing, and dismisses it.

    The worker stays until every ingress has dismissed it.
    """

    def __init__(self, router: Router, outbox: Outbox, warming: CacheWarming) -> None:
        self._router, self._outbox, self._warming = router, outbox, warming
        self._evacuating: set[WorkerView] = set()
        self._retired_s: dict[WorkerView, float] = {}  # of those that are yet to be dismissed

    def on_tick(self, streams: Iterable[OpenRequest]) -> None:
        workers = self._router.workers.values()
        if not (draining := [w for w in workers if w.connected and w.reported.draining]):
            return
        routes = [stream.route for stream in streams if stream.route]
        decoders = {route.decode for route in routes}
        holders = {r.peer_prefix.holder for r in routes if r.peer_prefix and not r.is_prefilled}
        for worker in draining:
            if worker not in decoders:
                self._advance(worker, is_awaited=worker.address in holders)

    def on_worker_lost(self, worker: WorkerView) -> None:
        self._evacuating.discard(worker)
        self._retired_s.pop(worker, None)

    def _advance(self, worker: WorkerView, is_awaited: bool) -> None:
        now_s = self._router.now_s
        if worker not in self._evacuating:
            self._evacuating.add(worker)
            self._warming.evacuate(worker)
        if worker not in self._warming and not worker.is_retired:
            self._router.retire(worker)
            self._retired_s[worker] = now_s
        if worker in self._retired_s and (
            not is_awaited or now_s - self._retired_s[worker] > LAST_FETCHES_S
        ):
            del self._retired_s[worker]
            self._outbox.send(worker.address, Dismiss())
