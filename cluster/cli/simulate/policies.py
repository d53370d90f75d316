"""The routing policies of a replay: Baton's, and the baselines that it is compared with."""

from abc import ABC, abstractmethod
from collections import Counter
from random import Random

from cluster.cli.simulate.scenario import Scenario
from cluster.routing.forecast import RoutingRequest
from cluster.routing.router import Route, Router
from cluster.routing.view import WorkerView
from workers.protocol.messages import Role


def make_router(scenario: Scenario) -> Router:
    if scenario.policy == "default":
        return (PrefillOnlyRouter if scenario.workers else Router)(scenario.disaggregate)
    return (Overlap if scenario.policy == "overlap" else RoundRobin)(scenario)


class PrefillOnlyRouter(Router):
    """Baton's router for `--workers`, where a request ends on the worker that prefills it."""

    def place(self, job: RoutingRequest, may_split: bool = True) -> Route | None:
        return self.place_prefill(job)


class Baseline(Router, ABC):
    """A router with Baton's index and views, which never fetches, and splits whenever it may."""

    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario.disaggregate)
        self._splits = scenario.disaggregate != "never"

    @abstractmethod
    def route(
        self, job: RoutingRequest, prefillers: list[WorkerView], decoders: list[WorkerView]
    ) -> Route:
        """Choose the workers. With no `decoders`, the request stays where it is prefilled."""

    def place(self, job: RoutingRequest, may_split: bool = True) -> Route:
        prefillers, decoders = self._with_role("prefill"), self._with_role("decode")
        if prefillers and self._splits:
            return self.route(job, prefillers, decoders)
        return self.route(job, decoders, [])

    def place_migration(self, job: RoutingRequest, source: WorkerView) -> None:
        return None

    def on_prefilled(self, route: Route) -> None:
        pass

    def on_ended(self, route: Route) -> None:
        pass

    def _with_role(self, role: Role) -> list[WorkerView]:
        return [worker for worker in self.workers.values() if worker.role == role]


class RoundRobin(Baseline):
    """A baseline in which the workers of each role take turns."""

    _turn = -1

    def route(
        self, job: RoutingRequest, prefillers: list[WorkerView], decoders: list[WorkerView]
    ) -> Route:
        self._turn += 1
        decode = decoders[self._turn % len(decoders)] if decoders else None
        return _route(prefillers[self._turn % len(prefillers)], decode)


class Overlap(Baseline):
    """A baseline that prefills where the fewest uncached tokens would queue, with random ties."""

    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario)
        self._random = Random(scenario.seed)
        self._queued: Counter[WorkerView] = Counter()
        self._uncached: dict[Route, int] = {}

    def route(
        self, job: RoutingRequest, prefillers: list[WorkerView], decoders: list[WorkerView]
    ) -> Route:
        hits = self.index.hits(job.hashes, job.prompt_tokens - 1)
        uncached = {w: job.prompt_tokens - hits.anywhere(w.index_id) for w in prefillers}
        prefill = min(
            uncached, key=lambda w: (self._queued[w] + uncached[w], self._random.random())
        )
        route = _route(prefill, min(decoders, key=lambda w: w.sequences, default=None))
        self._uncached[route] = uncached[prefill]
        self._queued[prefill] += uncached[prefill]
        return route

    def on_prefilled(self, route: Route) -> None:
        self._queued[route.prefill or route.decode] -= self._uncached.pop(route, 0)


def _route(prefill: WorkerView, decode: WorkerView | None) -> Route:
    return Route(decode, prefill, None, 0, 0) if decode else Route(prefill, None, None, 0, 0)
