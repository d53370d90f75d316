"""What a request would cost on each worker under its present load, and the choice between them."""

from dataclasses import dataclass, field
from functools import cache
from math import inf
from typing import NamedTuple

from cluster.routing.forecast import DecodeEstimate, Forecast, PrefillEstimate
from cluster.routing.view import WorkerView
from workers.protocol.latency import predict_s

NEAR_TIE = 0.1  # predictions are no finer
ROUNDING_S = 1e-9


class Candidate(NamedTuple):
    """The worker that was chosen for a request's prefill or its decoding."""

    worker: WorkerView
    estimate: PrefillEstimate
    is_split: bool = False


@dataclass
class Options:
    """The candidate workers for one request, as lists with one entry for each worker.

    A cost is the request's own time, plus what it adds to the time of others.
    """

    workers: list[WorkerView]
    estimates: list[PrefillEstimate]
    now_s: float
    costs_s: list[float] = field(default_factory=list)
    prompts_s: list[float] = field(default_factory=list)  # the part that a longer hit would cut
    splits: set[int] = field(default_factory=set)  # entries that would use the prefill worker

    def choose(self, uses: int) -> Candidate:
        """Pick the cheapest worker, or the one with the least recent work among its near ties.

        A second copy of a conversation only takes room, so a shorter hit is no tie. But a prefix
        that many requests use should spread, and its copy costs each of them only their share.
        New conversations may still gather on one worker of an idle cluster.
        """
        workers, costs_s, prompts_s = self.workers, self.costs_s, self.prompts_s
        best = costs_s.index(min(costs_s))
        # Like workers take equally long over the request itself, so only the wait is in doubt.
        limit_s = costs_s[best] + NEAR_TIE * workers[best].queued_s(self.now_s) + ROUNDING_S
        most_copy_s = uses * NEAR_TIE * prompts_s[best]

        def is_tie(i: int) -> bool:
            copy_s = 0.0
            if self.estimates[i].hit < self.estimates[best].hit:
                copy_s = max(ROUNDING_S, prompts_s[i] - prompts_s[best])
            return copy_s <= most_copy_s and costs_s[i] - copy_s <= limit_s

        near = (i for i, cost_s in enumerate(costs_s) if cost_s <= limit_s + most_copy_s)
        chosen = min(filter(is_tie, near), key=lambda i: workers[i].recent_work_s)
        return Candidate(workers[chosen], self.estimates[chosen], chosen in self.splits)


def prefill_options(forecast: Forecast, workers: list[WorkerView], now_s: float) -> Options:
    """Cost the request's prefill on each worker."""
    workers = forecast.shortlist(workers)
    estimates = forecast.estimates(workers)
    prompts_s = [estimate.prefill_s for estimate in estimates]
    costs_s = [w.queued_s(now_s) + own_s for w, own_s in zip(workers, prompts_s, strict=True)]
    for i, worker in enumerate(workers):
        if worker.sequences:  # left from an earlier role; the blocks of prompts go with the queue
            costs_s[i] += _wait_for_room_s(worker, estimates[i].decode)
    options = Options(workers, estimates, now_s, costs_s, prompts_s)
    _add_adapter_costs(options, forecast.job.adapter)
    return options


def decode_options(
    forecast: Forecast,
    workers: list[WorkerView],
    now_s: float,
    prefill: Candidate | None,
    split_up_to: int,
) -> Options:
    """Cost the request on each decode worker, split with `prefill` if that is cheaper.

    A worker whose hit is at most `split_up_to` tokens is split at any cost.
    """

    @cache
    def remote_s(decode_hit: int) -> float:
        if prefill is None:
            return inf
        handoff_s = forecast.handoff_s(prefill.worker.profile, prefill.estimate, decode_hit)
        return prefill.worker.queued_s(now_s) + prefill.estimate.prefill_s + handoff_s

    workers = forecast.shortlist(workers)
    options = Options(workers, forecast.estimates(workers), now_s)
    for i, (worker, estimate) in enumerate(zip(workers, options.estimates, strict=True)):
        hit, _, prefill_s, stall_s, decode = estimate
        step_s, answer_s, per_stream_s, _ = decode
        streams = worker.sequences
        prompt_s = prefill_s + stall_s * (streams - worker.awaiting_kv)
        split_s = remote_s(hit) + step_s
        # A near tie is split, since streams that come later would be stalled too.
        if split_s < prompt_s + NEAR_TIE * prefill_s or hit <= split_up_to:
            prompt_s = split_s
            options.splits.add(i)
        cost_s = worker.queued_s(now_s) + prompt_s + answer_s + per_stream_s * streams
        options.prompts_s.append(prompt_s)
        options.costs_s.append(cost_s + _wait_for_room_s(worker, decode))
    _add_adapter_costs(options, forecast.job.adapter)
    return options


def _add_adapter_costs(options: Options, adapter: str) -> None:
    """Add the time to swap the adapter in, and to wait for streams that hold every slot."""
    for i, worker in enumerate(options.workers if adapter else ()):
        capacity, decode = worker.info.capacity, options.estimates[i].decode
        if not capacity.swaps_adapters:
            continue
        if not worker.has_loaded(adapter):  # it takes the path of a restore from the host tier
            options.costs_s[i] += predict_s(
                worker.profile.latency.restore, 1, capacity.adapter_bytes
            )
        if streams := worker.sequences:  # prompts that hold slots are in the queue's time already
            share = worker.missing_adapter_slots(adapter) / capacity.adapter_slots
            options.costs_s[i] += share * (decode.answer_s + decode.per_stream_s * streams / 2)


def _wait_for_room_s(worker: WorkerView, decode: DecodeEstimate) -> float:
    """Return the time until enough of the worker's streams have ended to admit one more."""
    streams, missing_blocks = worker.sequences, decode.blocks - worker.free_blocks
    if missing_blocks <= 0 and streams < worker.profile.sequences:
        return 0.0
    share = max(
        1 / (streams + 1),  # blocks come free a whole stream at a time
        missing_blocks / max(1, min(worker.blocks, worker.blocks - worker.free_blocks)),
        (streams + 1) / worker.profile.sequences - 1,
    )
    return share * (decode.answer_s + decode.per_stream_s * streams / 2)
