"""Places each request by cached prefix and load. Costs are in tokens of prefill."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import count

from cluster.config import Disaggregate
from cluster.routing.index import CacheIndex
from kvtransfer.messages import Address
from workers.cache.geometry import Footprint
from workers.cache.hashing import block_hashes
from workers.protocol import Load, Report, WorkerInfo
from workers.request import Request

# A decode worker is passed over for one with a stream fewer, unless it has this much more cached.
TOKENS_PER_STREAM = 256


class WorkerView:
    def __init__(self, info: WorkerInfo) -> None:
        self.info = info
        self.address = info.address
        self.connected = False
        self.index = CacheIndex(info.capacity)
        self.reported = Load()
        # Our own placements count at once, so that a burst spreads before any report of it.
        self.placed_tokens = 0
        self.placed_sequences = 0
        self.last_chosen = -1

    def on_report(self, report: Report) -> None:
        self.reported = report.load
        if report.events:
            self.index.apply(report.events)
            self.connected |= report.events.is_snapshot

    @property
    def ready(self) -> bool:
        return self.connected and not self.reported.draining

    @property
    def queued_tokens(self) -> int:
        return max(self.reported.queued_tokens, self.placed_tokens)

    @property
    def sequences(self) -> int:
        return max(self.reported.sequences, self.placed_sequences)


@dataclass
class Route:
    """Counts towards its workers' load until it is told of the request's progress."""

    decode: WorkerView
    prefill: WorkerView | None
    tokens: int
    sequences: int

    def __post_init__(self) -> None:
        (self.prefill or self.decode).placed_tokens += self.tokens
        self.decode.placed_sequences += self.sequences

    def on_prefilled(self) -> None:
        (self.prefill or self.decode).placed_tokens -= self.tokens
        self.tokens = 0

    def on_ended(self) -> None:
        self.on_prefilled()
        self.decode.placed_sequences -= self.sequences
        self.sequences = 0


class Router:
    def __init__(self, disaggregate: Disaggregate) -> None:
        self.workers: dict[Address, WorkerView] = {}
        self._disaggregate = disaggregate
        self._choices = count()

    def able(self, role: str, footprint: Footprint) -> list[WorkerView]:
        workers = (worker for worker in self.workers.values() if worker.ready)
        return [w for w in workers if w.info.role == role and w.info.capacity.fits(footprint)]

    def place(self, request: Request, resuming: bool, may_split: bool) -> Route | None:
        tokens = len(request.prompt) - 1
        hashes = cache(lambda block_size: block_hashes(request.prompt, request.salt, block_size))

        @cache
        def uncached(worker: WorkerView) -> int:
            return tokens - worker.index.hit(hashes(worker.info.capacity.block_size), tokens)

        def cost(worker: WorkerView) -> int:
            return uncached(worker) + worker.queued_tokens + TOKENS_PER_STREAM * worker.sequences

        decoders = self.able("decode", request.footprint)
        if resuming and not decoders:  # any worker can decode, and a stream should not have to wait
            decoders, may_split = self.able("prefill", request.footprint), False
        decode = self._cheapest(decoders, cost)
        if decode is None:
            return None
        prefill = None
        if may_split and self._should_split(uncached(decode), decode.info.capacity.block_size):
            prefill = self._cheapest(self.able("prefill", Footprint(tokens)), cost)
        return Route(decode, prefill, uncached(prefill or decode), request.n)

    def _should_split(self, uncached_tokens: int, block_size: int) -> bool:
        if self._disaggregate == "auto":
            return uncached_tokens > block_size  # less than that hardly stalls a stream
        return self._disaggregate == "always"

    def _cheapest(
        self, workers: list[WorkerView], cost: Callable[[WorkerView], int]
    ) -> WorkerView | None:
        chosen = min(workers, key=lambda worker: (cost(worker), worker.last_chosen), default=None)
        if chosen:
            chosen.last_chosen = next(self._choices)
        return chosen
