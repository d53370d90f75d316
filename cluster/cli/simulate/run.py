"""One replay: the part of the ingress, between a trace and the modelled workers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from cluster.cli.common.trace import Row
from cluster.cli.simulate.policies import make_router
from cluster.cli.simulate.prefill_only import PrefillOnlyWorker
from cluster.cli.simulate.scenario import POOL, Scenario
from cluster.cli.simulate.split import SplitWorker
from cluster.cli.simulate.worker import Outcome, Site, Worker
from cluster.ingress.planner import Planner, Targets
from cluster.routing.forecast import Job
from kvtransfer.messages import Address
from workers.config.errors import StartupError
from workers.protocol.messages import Role
from workers.protocol.requests import generation_footprint

TICK_S = 0.1


@dataclass
class Result:
    scenario: Scenario
    outcomes: list[Outcome]
    prefill_workers: list[tuple[float, int]]  # from each time on


def replay(rows: Sequence[Row], scenario: Scenario, prefillers: Scenario | None = None) -> Result:
    """`prefillers` gives the prefill workers of a split another cache and timing."""
    if scenario.workers:
        rows = [row._replace(output_tokens=1) for row in rows]
    _check_fit(rows, scenario)
    return _Replay(scenario, prefillers or scenario).run(rows)


def _check_fit(rows: Sequence[Row], scenario: Scenario) -> None:
    capacity = scenario.capacity
    blocks = [
        capacity.peak_blocks(generation_footprint(row.prompt_tokens, row.output_tokens, 1), POOL)
        for row in rows
    ]
    if count := sum(n > capacity.blocks[POOL] for n in blocks):
        raise StartupError(
            f"{count} of {len(rows)} requests can never fit a worker's KV cache. The largest, on "
            f"line {rows[blocks.index(max(blocks))].line}, needs --kv-cache-tokens "
            f"{max(blocks) * capacity.block_size}"
        )


class _Replay:
    def __init__(self, scenario: Scenario, prefillers: Scenario) -> None:
        self._scenario = scenario
        self._router = make_router(scenario)
        site = Site(scenario, self._router)
        sites = {"prefill": replace(site, scenario=prefillers), "decode": site}
        self._clock = site.clock
        self._alone: dict[Address, PrefillOnlyWorker] = {}
        self._split: dict[Address, SplitWorker] = {}
        for number in range(scenario.workers or scenario.prefill + scenario.decode):
            name = f"worker-{number}"
            if scenario.workers:
                alone = PrefillOnlyWorker(site, name, self._alone)
                self._alone[alone.view.address] = alone
            else:
                role: Role = "prefill" if number < scenario.prefill else "decode"
                split = SplitWorker(sites[role], name, role, self._split)
                self._split[split.view.address] = split
        self._workers: Mapping[Address, Worker] = self._alone or self._split
        targets = Targets(scenario.ttft_target_s, scenario.tbt_target_s)
        self._planner = Planner(self._router, targets) if scenario.adaptive_roles else None
        self._prefill_workers = [(0.0, scenario.workers or scenario.prefill)]
        self._tick_s = 0.0

    def run(self, rows: Sequence[Row]) -> Result:
        for worker in self._workers.values():
            worker.report()
        outcomes = [Outcome(row, row.arrival_s / self._scenario.speed) for row in rows]
        for outcome in outcomes:
            self._clock.at(outcome.arrival_s, partial(self._arrive, outcome))
        self._clock.run(self._tick)
        for worker in self._workers.values():
            load = worker.load()
            assert not (load.sequences or load.queued_tokens or load.used_blocks), load
        return Result(self._scenario, outcomes, self._prefill_workers)

    def _arrive(self, outcome: Outcome) -> None:
        row, router = outcome.row, self._router
        hashes = row.hashes(self._scenario.block_size)
        job = Job(row.prompt_tokens, lambda _: hashes, row.output_tokens)
        route = router.place_prefill(job) if self._alone else router.place(job)
        assert route
        self._workers[route.decode.address].submit(outcome, hashes, route)

    def _tick(self) -> None:
        """It comes with the other events, so that a long lull in the trace costs nothing."""
        now_s = self._clock.now_s
        if now_s >= self._tick_s:
            self._tick_s = now_s + TICK_S
            for worker in self._workers.values():
                worker.on_tick()
            for view, role in self._planner.on_tick(now_s) if self._planner else ():
                self._split[view.address].role = role
                self._split[view.address].report()
                count = sum(view.role == "prefill" for view in self._router.workers.values())
                self._prefill_workers.append((now_s, count))
        self._router.on_tick(now_s)
