"""What both kinds of modelled worker have: a real cache, a real pace meter and real reports."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from cluster.cli.common.trace import Row
from cluster.cli.simulate.clock import Clock
from cluster.cli.simulate.scenario import POOL, Scenario
from cluster.routing.router import Route, Router
from kvtransfer.messages import Address, PeerPrefix
from kvtransfer.transport import Outbox
from workers.core.cache.block_table import BlockTable
from workers.core.cache.eviction import LruEviction
from workers.core.cache.host_tier import HostTier
from workers.core.cache.pool import BlockPool
from workers.core.latency_meter import LatencyMeter
from workers.core.reporter import Reporter
from workers.core.scheduler.step import Chunk
from workers.protocol.capacity import TARGET
from workers.protocol.latency import attention_pairs
from workers.protocol.messages import ModelLimits, Report, Role, WorkerInfo, WorkerLoad

_INGRESS = Address("ingress", "", b"")


@dataclass(eq=False, slots=True)
class Outcome:
    """What became of one request."""

    row: Row
    arrival_s: float
    cached_tokens: int = 0
    fetched_tokens: int = 0
    is_split: bool = False
    preemptions: int = 0
    ttft_s: float = 0.0
    tbt_s: float = 0.0  # the mean
    longest_gap_s: float = 0.0


@dataclass
class Site:
    """What the workers of one replay share."""

    scenario: Scenario
    router: Router
    clock: Clock = field(default_factory=Clock)


class Worker(ABC):
    def __init__(self, site: Site, name: str, role: Role) -> None:
        scenario = site.scenario
        self.clock, self.router, self.timing = site.clock, site.router, scenario.timing
        self.capacity = capacity = scenario.capacity
        eviction = None if scenario.policy == "default" else LruEviction()
        self.pool = BlockPool(POOL, capacity.blocks[POOL], eviction)
        self.host = HostTier({POOL: self.pool}, capacity)
        self.meter = LatencyMeter()
        self.queued_tokens = self.queued_pairs = 0
        info = WorkerInfo(
            Address(name, "", b""),
            role,
            node="",
            pid=0,
            device="",
            dtype="",
            kernels="",
            transport="",
            capacity=capacity,
            limits=ModelLimits(0, scenario.kv_cache_tokens, frozenset()),
            token_bytes={POOL: self.timing.token_bytes},
        )
        self.view = self.router.add(info)
        self._outbox = Outbox()
        self._reporter = Reporter({POOL: self.pool}, self.host.pools, self._outbox)
        self._reporter.subscribe(_INGRESS)

    @abstractmethod
    def submit(self, outcome: Outcome, hashes: list[bytes], route: Route) -> None: ...

    @abstractmethod
    def load(self) -> WorkerLoad: ...

    def report(self) -> None:
        self._copy_to_and_from_host()
        self._reporter.report(self.load(), self.meter.latency)
        for _, report in self._outbox.messages:
            assert isinstance(report, Report)
            self.router.on_report(self.view, report)
        self._outbox.messages.clear()

    def on_tick(self) -> None:
        latency = self.meter.latency
        self.meter.on_tick(self.clock.now_s)
        if self.meter.latency != latency:
            self.report()

    def new_table(self) -> BlockTable:
        return BlockTable(TARGET, [self.pool], self.capacity.block_size)

    def hit(self, hashes: list[bytes], limit: int) -> int:
        return self.new_table().find_hit(hashes, limit)

    def reach(self, hashes: list[bytes], limit: int, peer_prefix: PeerPrefix | None) -> int:
        """The tokens that a prompt is not expected to compute."""
        return (
            peer_prefix.tokens
            if peer_prefix
            else self.host.hit(hashes, limit) or self.hit(hashes, limit)
        )

    def queue(self, start: int, end: int, sign: int = 1) -> None:
        """Count a span of a prompt as waiting here, or with a `sign` of -1 as no longer."""
        self.queued_tokens += sign * (end - start)
        self.queued_pairs += sign * attention_pairs(start, end)

    def restore(self, hashes: list[bytes], limit: int) -> float:
        """Bring back what only the host has of a prefix, and return the time that takes."""
        stored = self.host.hit(hashes, limit)
        if not stored or not (tokens := self._missing(hashes, stored)):
            return 0.0
        self.host.restore(self.new_table(), hashes, stored, lambda: None)
        self._copy_to_and_from_host()
        seconds = self.timing.restore_s(tokens)
        self.meter.restore.add(seconds, 1, tokens * self.timing.token_bytes)
        return seconds

    def serve(self, hashes: list[bytes], limit: int, local_hit: int) -> tuple[int, float]:
        """How far the borrower's hit would then reach, and the time that takes."""
        seconds, table = self.restore(hashes, limit), self.new_table()
        table.acquire_longest_prefix(hashes, limit)
        tokens = table.computed
        table.release()
        if tokens <= local_hit:
            return local_hit, seconds
        return tokens, seconds + self.write_s(tokens - local_hit)

    def write_s(self, tokens: int) -> float:
        seconds = self.timing.write_s(tokens)
        self.meter.link.add(seconds, 1, tokens * self.timing.token_bytes)
        return seconds

    def store(self, hashes: list[bytes], tokens: int) -> None:
        """Cache a prefix that a peer has lent, if there is room."""
        if self._missing(hashes, tokens):
            table = self.new_table()
            table.reserve(hashes, tokens)
            table.commit(tokens, hashes)
            table.release()

    def blocks_in_use(self, hashes: list[bytes], tokens: int) -> int:
        """Those of a prefix that a request could share without taking any room."""
        pool = self.pool
        blocks = map(pool.by_hash.get, hashes[: tokens // self.capacity.block_size])
        return sum(block is not None and pool.in_use(block) for block in blocks)

    def _missing(self, hashes: list[bytes], tokens: int) -> int:
        """The tokens of a prefix that the device lacks, or 0 if it has no room for them."""
        size = self.capacity.block_size
        if tokens // size - self.blocks_in_use(hashes, tokens) > self.pool.available:
            return 0
        return size * sum(h not in self.pool.by_hash for h in hashes[: tokens // size])

    def _copy_to_and_from_host(self) -> None:
        for _ in self.host.take_copies():
            self.host.on_copied()


def chunk(start: int, end: int) -> Chunk:
    """All that a pace meter reads of one."""
    return Chunk(start, end, [], {})
