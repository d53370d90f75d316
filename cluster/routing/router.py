"""Places each request where it is predicted to cost the least time, its own and that of others."""

from dataclasses import dataclass
from math import inf

from cluster.config.settings import Disaggregate
from cluster.routing.forecast import Forecast, RoutingRequest
from cluster.routing.history import History, PrefixHistory
from cluster.routing.index import CacheIndex
from cluster.routing.options import Candidate, decode_options, prefill_options
from cluster.routing.profiles import Profiler
from cluster.routing.view import WorkerView
from kvtransfer.blocks import Footprint, blocks_for
from kvtransfer.messages import Address, PeerPrefix
from workers.protocol.messages import Report, Role, WorkerInfo

CALIBRATE_EVERY_S = 0.5
RECENT_HALF_LIFE_S = 60.0
ANSWERS_REMEMBERED = 200
DRAIN_PATIENCE = 0.75  # of a worker's drain timeout; the rest is for the last fetches and writes


@dataclass(eq=False)
class Route:
    """The workers that a request was placed on.

    It counts towards their load until the router is told of its progress.
    """

    decode: WorkerView
    prefill: WorkerView | None
    peer_prefix: PeerPrefix | None  # for whichever of them prefills
    sequences: int
    blocks: int
    seen_tokens: int = 0
    is_prefilled: bool = False
    adapter: str = ""


class Router:
    """Tracks the workers' load and caches, and places requests on them. It does no I/O."""

    def __init__(self, disaggregate: Disaggregate) -> None:
        self.workers: dict[Address, WorkerView] = {}
        self.index = CacheIndex()
        self.answer_tokens = 128.0  # the mean of recent answers
        self.disaggregate = disaggregate
        self._profiler = Profiler()
        self.now_s = self._calibrated_s = 0.0
        self._history = History()

    def add(self, info: WorkerInfo) -> WorkerView:
        self.workers[info.address] = worker = WorkerView(info, self.index.add(info.capacity))
        self._calibrate()
        return worker

    def remove(self, worker: WorkerView) -> None:
        worker.set_connected(False)
        del self.workers[worker.address]
        self.index.remove(worker.index_id)

    def on_report(self, worker: WorkerView, report: Report) -> None:
        worker.on_load(report.load)
        if report.latency:
            worker.latency = report.latency
        if report.load.draining and worker.leaves_by_s == inf:
            worker.leaves_by_s = self.now_s + DRAIN_PATIENCE * worker.info.drain_timeout_s
        if report.events and report.events.is_snapshot:
            worker.set_connected(True)
        if report.events and not worker.is_retired:
            self.index.apply(worker.index_id, report.events)

    def retire(self, worker: WorkerView) -> None:
        """Forget the cache of a worker that is about to end, which would hide other holders."""
        worker.is_retired = True
        self.index.clear(worker.index_id)

    def on_disconnected(self, worker: WorkerView) -> None:
        worker.set_connected(False)
        self.index.clear(worker.index_id)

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
            if route.prefill:
                route.decode.awaiting_kv -= route.sequences
                route.prefill.add_adapter(route.adapter, -1)

    def on_answered(self, tokens: int) -> None:
        self.answer_tokens += (tokens - self.answer_tokens) / ANSWERS_REMEMBERED

    def on_ended(self, route: Route) -> None:
        self.on_prefilled(route)
        route.decode.add_streams(-route.sequences, 0)
        route.decode.add_adapter(route.adapter, -1)

    def workers_that_fit(
        self, role: Role, footprint: Footprint, adapter: str = ""
    ) -> list[WorkerView]:
        """Return the ready workers of a role that have the adapter, the context and the pools."""
        tokens = footprint.tokens if footprint.sequences == 1 else inf  # the quick and usual case
        workers = (w for w in self.workers.values() if w.role == role and w.ready)
        # Contexts differ during an update of `max_model_len`.
        workers = (w for w in workers if footprint.tokens <= w.info.limits.context_tokens)
        if adapter:
            workers = (w for w in workers if w.info.capacity.has_adapter(adapter))
        return [
            w for w in workers if tokens <= w.tokens_that_fit or w.info.capacity.fits(footprint)
        ]

    def decoders(self, footprint: Footprint, adapter: str) -> list[WorkerView]:
        """Return the workers that could decode a request. Any can, if it has to."""
        return self.workers_that_fit("decode", footprint, adapter) or self.workers_that_fit(
            "prefill", footprint, adapter
        )

    def place(self, job: RoutingRequest, may_split: bool = True) -> Route | None:
        """Choose a decode worker, and perhaps a prefill worker. None if no worker can serve."""
        if not (decoders := self.decoders(job.footprint, job.adapter)):
            return None
        forecast, history = self._forecast(job)
        prefill, split_up_to = None, -1
        if may_split and self.disaggregate != "never" and decoders[0].role == "decode":
            prefill = self._choose_prefiller(forecast, history)
        if prefill:
            split_up_to = self._must_split_up_to(job, prefill)
        options = decode_options(forecast, decoders, self.now_s, prefill, split_up_to)
        decode = options.choose(history.uses)
        prefill = prefill if decode.is_split else None
        return self._add_route(decode, prefill, job.n, history, job.adapter)

    def place_migration(self, job: RoutingRequest, source: WorkerView) -> Route | None:
        """Choose where a running stream goes. Unless its worker drains, that needs spare room."""
        workers = [w for w in self.decoders(job.footprint, job.adapter) if w is not source]
        if not source.reported.draining:
            blocks = blocks_for(job.prompt_tokens, source.info.capacity.block_size)
            workers = [
                w
                for w in workers
                if w.role == "decode"
                and w.profile.geometry == source.profile.geometry
                and w.has_spare_room(blocks)
            ]
        if not workers:
            return None
        forecast = Forecast(job, self.index, self.workers.values(), self.answer_tokens)
        decode = decode_options(forecast, workers, self.now_s, None, -1).choose(uses=0)
        history = PrefixHistory(uses=0, seen_tokens=job.prompt_tokens - 1)
        return self._add_route(decode, None, job.n, history, job.adapter)

    def place_prefill(self, job: RoutingRequest) -> Route | None:
        """Place a request that ends with its prompt on a prefill worker alone."""
        forecast, history = self._forecast(job)
        placement = self._choose_prefiller(forecast, history)
        return self._add_route(placement, None, 0, history, job.adapter) if placement else None

    def place_scoring(self, job: RoutingRequest, footprint: Footprint) -> Route | None:
        """Place a scoring request, which is all prefill, where it stalls no stream if possible."""
        prefillers = self.workers_that_fit("prefill", footprint, job.adapter)
        decoders = self.workers_that_fit("decode", footprint, job.adapter)
        first, second = (
            (decoders, prefillers) if self.disaggregate == "never" else (prefillers, decoders)
        )
        if not (workers := first or second):
            return None
        forecast, history = self._forecast(job)
        placement = prefill_options(forecast, workers, self.now_s).choose(history.uses)
        return self._add_route(placement, None, 0, history, job.adapter)

    def _calibrate(self) -> None:
        workers = self.workers.values()
        profiles = self._profiler.profiles([(worker.info, worker.latency) for worker in workers])
        for worker, profile in zip(workers, profiles, strict=True):
            worker.profile = profile

    def _forecast(self, job: RoutingRequest) -> tuple[Forecast, PrefixHistory]:
        forecast = Forecast(job, self.index, self.workers.values(), self.answer_tokens)
        worker = forecast.holder or next(iter(self.workers.values()))
        block_size = worker.profile.geometry.block_size
        return forecast, self._history.add(job.hashes(block_size), forecast.longest_hit, block_size)

    def _choose_prefiller(self, forecast: Forecast, history: PrefixHistory) -> Candidate | None:
        job = forecast.job
        workers = self.workers_that_fit("prefill", Footprint(job.prompt_tokens - 1), job.adapter)
        if not workers:
            return None
        return prefill_options(forecast, workers, self.now_s).choose(history.uses)

    def _must_split_up_to(self, job: RoutingRequest, prefill: Candidate) -> int:
        """Return the longest hit on a decode worker at which the job is split at any cost."""
        if self.disaggregate == "always":
            return job.prompt_tokens
        worker = prefill.worker
        if worker.latency.link or worker.queued_s(self.now_s):
            return -1
        # A link is measured only by use, so an idle one is tried if that costs no more computing.
        return min(prefill.estimate.hit, job.prompt_tokens - 2 - worker.profile.geometry.block_size)

    def _add_route(
        self,
        decode: Candidate,
        prefill: Candidate | None,
        sequences: int,
        history: PrefixHistory,
        adapter: str = "",
    ) -> Route:
        """Make the route, and count it towards its workers' load."""
        prefiller, estimate, _ = prefill or decode
        decode_estimate = decode.estimate.decode
        blocks = decode_estimate.blocks if sequences else 0
        remote = prefiller if prefill else None
        route = Route(
            decode.worker,
            remote,
            estimate.peer_prefix,
            sequences,
            blocks,
            history.seen_tokens,
            adapter=adapter,
        )
        # Also if a full decode worker holds it back: hiding that backlog makes an overload worse.
        prefiller.add_prefill(route, estimate.prefill_s, self.now_s)
        decode.worker.add_streams(sequences, blocks)
        decode.worker.add_adapter(adapter, 1)
        if prefill:
            decode.worker.awaiting_kv += sequences
            prefiller.add_adapter(adapter, 1)
        decode.worker.recent_work_s += decode_estimate.per_stream_s * sequences
        return route
