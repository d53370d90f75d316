"""A worker that runs one prefill at a time, in order, and gives no answers."""

from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from cluster.cli.simulate.worker import Outcome, Site, Worker, chunk
from cluster.routing.router import Route
from kvtransfer.messages import Address
from workers.core.cache.block_table import BlockTable
from workers.protocol.messages import WorkerLoad


class _Prefill(NamedTuple):
    outcome: Outcome
    hashes: list[bytes]
    route: Route
    head_start: int


class PrefillOnlyWorker(Worker):
    def __init__(self, site: Site, name: str, peers: Mapping[Address, Worker]) -> None:
        super().__init__(site, name, "prefill")
        self._peers = peers
        self._prefills: deque[_Prefill] = deque()  # the first is running

    def submit(self, outcome: Outcome, hashes: list[bytes], route: Route) -> None:
        tokens = outcome.row.prompt_tokens
        head_start = self.reach(hashes, tokens - 1, route.peer_prefix)
        self._prefills.append(_Prefill(outcome, hashes, route, head_start))
        self.queue(head_start, tokens)
        if len(self._prefills) == 1:
            self._start()
        self.report()

    def load(self) -> WorkerLoad:
        return WorkerLoad(
            queued_tokens=self.queued_tokens,
            queued_pairs=self.queued_pairs,
            used_blocks=self.pool.blocks - self.pool.available,
        )

    def _start(self) -> None:
        outcome, hashes, route, _ = self._prefills[0]
        tokens, table = outcome.row.prompt_tokens, self.new_table()
        moving_s = 0.0 if route.peer_prefix else self.restore(hashes, tokens - 1)
        hit = cached = self.hit(hashes, tokens - 1)
        if (peer_prefix := route.peer_prefix) and peer_prefix.tokens > hit:
            cached, moving_s = self._peers[peer_prefix.holder].serve(
                hashes, peer_prefix.tokens, hit
            )
        outcome.cached_tokens, outcome.fetched_tokens = cached, cached - hit
        compute_s = self.timing.step_s([(cached, tokens)])
        self.clock.at(self.clock.now_s + moving_s + compute_s, partial(self._end, table, compute_s))
        if cached == hit:
            table.acquire_longest_prefix(hashes, hit)

    def _end(self, table: BlockTable, compute_s: float) -> None:
        outcome, hashes, route, head_start = self._prefills.popleft()
        tokens, cached = outcome.row.prompt_tokens, outcome.cached_tokens
        if outcome.fetched_tokens:
            self.store(hashes, cached)
            table.acquire_longest_prefix(hashes, cached)
        whole = tokens - tokens % table.block_size
        has_room = table.grow(whole)
        assert has_room
        table.commit(whole, hashes)
        table.seen_tokens = route.seen_tokens
        table.release()
        outcome.ttft_s = self.clock.now_s - outcome.arrival_s
        self.meter.on_step([chunk(cached, tokens)], compute_s)
        self.queue(head_start, tokens, -1)
        if self._prefills:
            self._start()
        self.report()
        self.router.on_prefilled(route)
        self.router.on_ended(route)
