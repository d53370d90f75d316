"""Times one routing decision on a large cluster, hashing aside, and weighs the router's index."""

import argparse
import random
import statistics
import time
import tracemalloc
from collections.abc import Iterator

from cluster.routing.forecast import RoutingRequest
from cluster.routing.router import Route, Router
from cluster.routing.view import WorkerView
from kvtransfer.cache_specs import attention_spec
from kvtransfer.layout import PoolId
from kvtransfer.messages import Address
from workers.protocol.capacity import TARGET, Capacity
from workers.protocol.hashing import HASH_BYTES
from workers.protocol.messages import CacheEvents, ModelLimits, Report, Role, WorkerInfo, WorkerLoad

BLOCK_SIZE = 16
SYSTEM_BLOCKS, DOCUMENTS, COPIES = 64, 256, 4
FULL, WINDOW = PoolId(TARGET, attention_spec(None)), PoolId(TARGET, attention_spec(1024))


class Cluster:
    """Every worker has the system prompt, and each document is on a few, to different depths."""

    def __init__(self, prefill: int, decode: int, pools: list[PoolId]) -> None:
        self.router, self.random, self._pools = Router("auto"), random.Random(0), pools
        self.system = self.hashes(SYSTEM_BLOCKS)
        roles: list[Role] = [
            "prefill" if i < prefill else "decode" for i in range(prefill + decode)
        ]
        self.workers = [self._add(number, role) for number, role in enumerate(roles)]

    def hashes(self, blocks: int) -> list[bytes]:
        return [self.random.randbytes(HASH_BYTES) for _ in range(blocks)]

    def report(self, worker: WorkerView, hashes: list[bytes], present: bool = True) -> None:
        changes = dict.fromkeys(self._pools, dict.fromkeys(hashes, present))
        events = CacheEvents(changes, is_snapshot=not worker.connected)
        streams = self.random.randrange(64) * (worker.role == "decode")
        load = WorkerLoad(self.random.randrange(8000), streams, used_blocks=streams * 200)
        self.router.on_report(worker, Report([], load, events))

    def _add(self, number: int, role: Role) -> WorkerView:
        capacity = Capacity(BLOCK_SIZE, dict.fromkeys(self._pools, 30_000), {TARGET: 4096}, 256)
        address, limits = Address(str(number), "", b""), ModelLimits(1, 1 << 17, frozenset())
        token_bytes = dict.fromkeys(self._pools, 1 << 17)
        info = WorkerInfo(address, role, "", 0, "", "", "", "", capacity, limits, token_bytes)
        worker = self.router.add(info)
        self.report(worker, self.system)
        return worker


def decision_times_s(cluster: Cluster, tokens: int, decisions: int) -> Iterator[float]:
    rng, router, blocks = cluster.random, cluster.router, tokens // BLOCK_SIZE
    prompts = [cluster.system + cluster.hashes(blocks - SYSTEM_BLOCKS) for _ in range(DOCUMENTS)]
    for prompt in prompts:
        for worker in rng.sample(cluster.workers, COPIES):
            cluster.report(worker, prompt[: rng.randrange(blocks)])
    routes: list[Route] = []
    for _ in range(decisions):
        # New objects, as from hashing: the index must not be helped by their identity.
        hashes = {BLOCK_SIZE: [bytes(memoryview(h)) for h in rng.choice(prompts)]}
        hashes[BLOCK_SIZE][-1:] = cluster.hashes(1)
        start_s = time.perf_counter()
        route = router.place(RoutingRequest(tokens, hashes.__getitem__, max_tokens=256))
        yield time.perf_counter() - start_s
        assert route
        routes.append(route)
        if len(routes) > len(cluster.workers):
            router.on_ended(routes.pop(0))


def index_bytes_per_block(turnovers: int, blocks: int) -> Iterator[float]:
    """After each time that every worker has replaced all that it holds."""
    cluster = Cluster(8, 8, [FULL])
    tracemalloc.start()
    for turn in range(turnovers):
        for worker in cluster.workers:
            for held, present in (turn - 1, False), (turn, True):
                cluster.random.seed(f"{worker.index_id} {held}")
                cluster.report(worker, cluster.hashes(blocks), present)
        yield tracemalloc.get_traced_memory()[0] / blocks / len(cluster.workers)
    tracemalloc.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=32_000)
    parser.add_argument("--decisions", type=int, default=3000)
    args = parser.parse_args()
    print("| Cluster | Median, ms | p99, ms |\n|---|---|---|")
    for name, prefill, pools in [
        ("half prefill, half decode", args.workers // 2, [FULL]),
        ("the same, with a second window", args.workers // 2, [FULL, WINDOW]),
        ("colocated", 0, [FULL]),
    ]:
        cluster = Cluster(prefill, args.workers - prefill, pools)
        times_s = list(decision_times_s(cluster, args.tokens, args.decisions))
        percentiles = statistics.quantiles(times_s, n=100)
        print(f"| {name} | {percentiles[49] * 1e3:.2f} | {percentiles[98] * 1e3:.2f} |")
    sizes = ", ".join(
        f"{size:.0f}" for size in index_bytes_per_block(8, 2 * args.tokens // BLOCK_SIZE)
    )
    print(f"\nBytes of index for each block held, as the caches turn over: {sizes}")


if __name__ == "__main__":
    main()
