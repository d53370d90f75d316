"""Places each request where it is predicted to cost the least time, its own and that of others."""

from collections import OrderedDict
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from cluster.config import Disaggregate
from cluster.routing.forecast import Estimate, Forecast, Job
from cluster.routing.index import CacheIndex
from cluster.routing.profiles import Profiler
from cluster.routing.view import WorkerView
from kvtransfer.messages import Address, Loan
from workers.cache.geometry import Footprint
from workers.protocol import Report, Role, WorkerInfo

NEAR_TIE = 0.1  # predictions are no finer
ROUNDING_S = 1e-9
CALIBRATE_EVERY_S = 0.5
RECENT_HALF_LIFE_S = 60.0
ANSWERS_REMEMBERED = 200
PREFIXES_REMEMBERED = 4096


@dataclass(eq=False)
class Route:
    """Counts towards its workers' load until the router is told of its progress."""

    decode: WorkerView
    prefill: WorkerView | None
    loan: Loan | None  # for whichever of them prefills
    sequences: int
    blocks: int
    is_prefilled: bool = False


class _Choice(NamedTuple):
    worker: WorkerView
    estimate: Estimate


class Router:
    def __init__(self, disaggregate: Disaggregate) -> None:
        self.workers: dict[Address, WorkerView] = {}
        self.index = CacheIndex()
        self.answer_tokens = 128.0  # the mean of recent answers
        self._disaggregate = disaggregate
        self._profiler = Profiler()
        self.now_s = self._calibrated_s = 0.0
        self._prefix_uses: OrderedDict[bytes, int] = OrderedDict()

    def add(self, info: WorkerInfo) -> WorkerView:
        self.workers[info.address] = worker = WorkerView(info, self.index.add(info.capacity))
        self._calibrate()
        return worker

    def remove(self, worker: WorkerView) -> None:
        del self.workers[worker.address]
        self.index.remove(worker.slot)

    def on_report(self, worker: WorkerView, report: Report) -> None:
        worker.on_load(report.load)
        if report.pace:
            worker.pace = report.pace
        if report.events:
            self.index.apply(worker.slot, report.events)
            if report.events.is_snapshot:
                worker.set_connected(True)

    def on_disconnected(self, worker: WorkerView) -> None:
        worker.set_connected(False)
        self.index.clear(worker.slot)

    def on_tick(self, now_s: float) -> None:
        self.now_s = now_s
        if (elapsed_s := now_s - self._calibrated_s) >= CALIBRATE_EVERY_S:
            self._calibrated_s = now_s
            self._calibrate()
            for worker in self.workers.values():
                worker.recent_work_s *= 0.5 ** (elapsed_s / RECENT_HALF_LIFE_S)

    def on_prefilled(self, route: Route) -> None:
        if not route.is_prefilled:
            route.is_prefilled = True
            (route.prefill or route.decode).end_prefill(route, self.now_s)
            route.decode.add_streams(0, -route.blocks)
            route.decode.awaited -= route.sequences if route.prefill else 0

    def on_answered(self, tokens: int) -> None:
        self.answer_tokens += (tokens - self.answer_tokens) / ANSWERS_REMEMBERED

    def on_ended(self, route: Route) -> None:
        self.on_prefilled(route)
        route.decode.add_streams(-route.sequences, 0)

    def able(self, role: Role, footprint: Footprint) -> list[WorkerView]:
        most_blocks = cache(lambda size: footprint.peak_blocks(None, size, 0))
        return [
            w
            for w in self.workers.values()
            if w.role == role
            and w.ready
            and (
                most_blocks(w.profile.geometry[0]) <= w.fewest_blocks
                or w.info.capacity.fits(footprint)
            )
        ]

    def place(self, job: Job, resuming: bool = False, may_split: bool = True) -> Route | None:
        decoders = self.able("decode", job.footprint)
        if resuming and not decoders:  # any worker can decode, and a stream should not have to wait
            decoders, may_split = self.able("prefill", job.footprint), False
        if not decoders:
            return None
        forecast, uses = self._forecast(job)
        prefill = None
        if may_split and self._disaggregate != "never":
            prefill = self._choose_prefiller(forecast, uses)
        estimates = forecast.estimates(decoders)
        costs_s, prompts_s, splits = self._decode_costs(forecast, decoders, estimates, prefill)
        chosen = self._choose(decoders, estimates, costs_s, prompts_s, uses)
        decode = _Choice(decoders[chosen], estimates[chosen])
        return self._book(decode, prefill if splits[chosen] else None, job.n)

    def place_prefill(self, job: Job) -> Route | None:
        """For a request that ends with its prompt, on the prefill worker itself."""
        choice = self._choose_prefiller(*self._forecast(job))
        return self._book(choice, None, sequences=0) if choice else None

    def _calibrate(self) -> None:
        workers = self.workers.values()
        profiles = self._profiler.profiles([(worker.info, worker.pace) for worker in workers])
        for worker, profile in zip(workers, profiles, strict=True):
            worker.profile = profile

    def _forecast(self, job: Job) -> tuple[Forecast, int]:
        """Also how many requests before it had their longest hit end at the same block."""
        forecast = Forecast(job, self.index, self.workers.values(), self.answer_tokens)
        if forecast.lender is None:
            return forecast, 0
        block_size = forecast.lender.profile.geometry[0]
        prefix = job.hashes(block_size)[forecast.longest_hit // block_size - 1]
        uses = self._prefix_uses.pop(prefix, 0)
        self._prefix_uses[prefix] = uses + 1
        if len(self._prefix_uses) > PREFIXES_REMEMBERED:
            self._prefix_uses.popitem(last=False)
        return forecast, uses

    def _choose_prefiller(self, forecast: Forecast, uses: int) -> _Choice | None:
        workers = self.able("prefill", Footprint(forecast.job.prompt_tokens - 1))
        if not workers:
            return None
        estimates, now_s = forecast.estimates(workers), self.now_s
        prompts_s = [estimate.prefill_s for estimate in estimates]
        costs_s = [w.queued_s(now_s) + own_s for w, own_s in zip(workers, prompts_s, strict=True)]
        chosen = self._choose(workers, estimates, costs_s, prompts_s, uses)
        return _Choice(workers[chosen], estimates[chosen])

    def _decode_costs(
        self,
        forecast: Forecast,
        decoders: list[WorkerView],
        estimates: list[Estimate],
        prefill: _Choice | None,
    ) -> tuple[list[float], list[float], list[bool]]:
        """For each, the cost in seconds, the prompt's part of it, and whether that is split."""
        now_s, costs_s, prompts_s, splits = self.now_s, [], [], []
        split_up_to = self._must_split_up_to(forecast.job, prefill.worker) if prefill else -1

        @cache
        def remote_s(decode_hit: int) -> float:
            if prefill is None:
                return float("inf")
            worker, estimate = prefill
            handoff_s = forecast.handoff_s(worker.profile, estimate, decode_hit)
            return worker.queued_s(now_s) + estimate.prefill_s + handoff_s

        for worker, (hit, _, prefill_s, stall_s, outlook) in zip(decoders, estimates, strict=True):
            step_s, answer_s, per_stream_s, blocks = outlook
            streams = worker.sequences
            local_s = prefill_s + stall_s * (streams - worker.awaited)
            split_s = remote_s(hit) + step_s
            # A near tie is split, since streams that come later would be stalled too.
            split = split_s < local_s + NEAR_TIE * prefill_s or hit <= split_up_to
            cost_s = worker.queued_s(now_s) + answer_s + per_stream_s * streams
            if blocks > worker.free_blocks or streams >= worker.profile.sequences:
                lifetime_s = answer_s + per_stream_s * streams / 2
                cost_s += lifetime_s * _share_to_wait_for(worker, blocks)
            prompts_s.append(prompt_s := split_s if split else local_s)
            costs_s.append(cost_s + prompt_s)
            splits.append(split)
        return costs_s, prompts_s, splits

    def _must_split_up_to(self, job: Job, prefill: WorkerView) -> int:
        """The longest hit on a decode worker with which the job is split at any cost."""
        if self._disaggregate == "always":
            return job.prompt_tokens
        # A link is measured only by use, so an idle one that has no figure is tried.
        is_untried = not (prefill.pace.link or prefill.queued_s(self.now_s))
        return job.prompt_tokens - 2 - prefill.profile.geometry[0] if is_untried else -1

    def _choose(
        self,
        workers: list[WorkerView],
        estimates: list[Estimate],
        costs_s: list[float],
        prompts_s: list[float],
        uses: int,
    ) -> int:
        """The index of the cheapest, or of the one with the least recent work among its near ties.

        A second copy of a conversation only takes room, so a shorter hit is no tie. But a prefix
        that many requests use should spread, and its copy costs each of them only their share.
        """
        chosen = best = costs_s.index(min(costs_s))
        # Like workers take equally long over the request itself, so only the wait is in doubt.
        limit_s = costs_s[best] + NEAR_TIE * workers[best].queued_s(self.now_s) + ROUNDING_S
        least_work_s = workers[best].recent_work_s
        for i, worker in enumerate(workers):
            if worker.recent_work_s >= least_work_s:
                continue
            copy_s = 0.0
            if estimates[i].hit < estimates[best].hit:
                copy_s = max(ROUNDING_S, prompts_s[i] - prompts_s[best])
            if copy_s <= uses * NEAR_TIE * prompts_s[best] and costs_s[i] - copy_s <= limit_s:
                chosen, least_work_s = i, worker.recent_work_s
        return chosen

    def _book(self, decode: _Choice, prefill: _Choice | None, sequences: int) -> Route:
        (prefiller, estimate), outlook = prefill or decode, decode.estimate.outlook
        blocks = outlook.blocks if sequences else 0
        route = Route(
            decode.worker, prefiller if prefill else None, estimate.loan, sequences, blocks
        )
        prefiller.add_prefill(route, estimate.prefill_s, self.now_s)
        decode.worker.add_streams(sequences, blocks)
        decode.worker.awaited += sequences if prefill else 0
        decode.worker.recent_work_s += outlook.per_stream_s * sequences
        return route


def _share_to_wait_for(worker: WorkerView, blocks: int) -> float:
    """The part of the worker's streams that must end before it has room for one more."""
    used_blocks = max(1, min(worker.blocks, worker.blocks - worker.free_blocks))
    return max(
        1 / (worker.sequences + 1),  # blocks come free a whole stream at a time
        (blocks - worker.free_blocks) / used_blocks,
        (worker.sequences + 1) / worker.profile.sequences - 1,
    )
