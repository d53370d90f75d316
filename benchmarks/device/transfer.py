"""Times writes of scattered blocks to another process: by our transport, and by bare NIXL."""

import gc
import queue
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.device.bench import Bench
from benchmarks.device.child import child
from benchmarks.device.limits import copy_bytes_per_s
from benchmarks.device.measurement import Measurement
from benchmarks.device.shapes import Shape
from benchmarks.device.sizes import sizes_for
from kvtransfer.cache_specs import attention_spec
from kvtransfer.layout import PoolId
from kvtransfer.messages import Address
from kvtransfer.nixl_transport import NixlTransport
from kvtransfer.transport import TransportEvent, Write, WriteEnded, WriteId
from workers.runner.parallel.rank import cuda_major, region_of

POOL = PoolId("target", attention_spec(None))
BLOCK_SIZE = 16
RUNS = 45


class _Writers(NamedTuple):
    """Each writes the same blocks once, and returns when they have arrived."""

    ours: Callable[[], None]
    bare: Callable[[], None]


def measure_transfer(bench: Bench, shape: Shape, tokens: int) -> Measurement:
    """Of this many tokens' KV in 16 bits. One write counts as a step."""
    result = Measurement(f"{shape.name}: transfer of {tokens:,} tokens")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    gc.collect()  # an earlier suite's engine may still hold memory that the receiver needs
    torch.cuda.empty_cache()
    size = tokens * shape.layers * shape.kv_width * torch.bfloat16.itemsize
    blocks = tokens // BLOCK_SIZE
    with _writers(device, blocks, size // blocks, bench.in_child) as writers:
        if bench.timed:
            ours, bare = (size / time_s for time_s in _medians_s(*writers))
            result.figures = {"gb_per_s": ours / 1e9, "bare_nixl_gb_per_s": bare / 1e9}
            result.share = ours / copy_bytes_per_s(device, sizes_for(bench).copy_bytes)
            result.limit = "copy rate"
        with bench.tracer() as trace:
            writers.ours()
    result.add_trace(trace, 1, bench.timed)
    return result


def write_bytes_per_s(device: torch.device, blocks: int, block_bytes: int) -> tuple[float, float]:
    """Ours, then that of NIXL's calls alone in a busy loop."""
    with _writers(device, blocks, block_bytes) as writers:
        ours_s, bare_s = _medians_s(*writers)
    return blocks * block_bytes / ours_s, blocks * block_bytes / bare_s


@contextmanager
def _writers(
    device: torch.device, blocks: int, block_bytes: int, in_child: Callable[[], None] | None = None
) -> Iterator[_Writers]:
    """Starts a receiver, and checks that a first write reaches it intact."""
    pool = torch.randint(256, (2 * blocks, block_bytes), dtype=torch.uint8, device=device)
    sources, destinations = (random.Random(s).sample(range(len(pool)), blocks) for s in (0, 1))
    sent = _checksums(pool, sources)  # which also waits for the pool to be filled
    events: queue.Queue[TransportEvent] = queue.Queue()
    transport = NixlTransport("source", {POOL: region_of(pool)}, events.put, cuda_major(device))
    with child(_receive, device, pool.shape, first=in_child) as receiver, closing(transport):
        agent_metadata, peer = receiver.recv(), Address("destination", "", b"")
        write = Write(
            WriteId("benchmark", 0), peer, agent_metadata, {POOL: sources}, {POOL: destinations}
        )

        def ours() -> None:
            transport.write(write)
            event = events.get()
            assert event == WriteEnded(write.id, blocks * block_bytes), event

        ours()
        receiver.send(destinations)
        assert receiver.recv() == sent, "the bytes did not arrive"
        yield _Writers(ours, _bare(transport, write))


def _bare(transport: NixlTransport, write: Write) -> Callable[[], None]:
    """The same agent and descriptors, without our thread, its queues and its sleeps."""
    nixl, agent, peer = (
        transport._nixl,
        transport._agent,
        transport.connections[write.agent_metadata],
    )
    sources = transport._descriptors(transport._regions, write.sources, {})
    destinations = transport._descriptors(peer.regions, write.destinations, {})

    def run() -> None:
        handle = agent.createXferReq(nixl.NIXL_WRITE, sources, destinations, peer.agent_name)
        status = agent.postXferReq(handle)
        while status == nixl.NIXL_IN_PROG:
            status = agent.getXferStatus(handle)
        agent.releaseXferReq(handle)

    return run


def _medians_s(*works: Callable[[], None]) -> list[float]:
    """They take turns, since a shared machine's memory changes speed from moment to moment."""
    times_s: list[list[float]] = [[] for _ in works]
    for _ in range(RUNS):
        for work, own in zip(works, times_s, strict=True):
            start_s = time.perf_counter()
            work()
            own.append(time.perf_counter() - start_s)
    return list(map(statistics.median, times_s))


def _receive(parent: Connection, device: torch.device, shape: torch.Size) -> None:
    pool = torch.empty(shape, dtype=torch.uint8, device=device)
    transport = NixlTransport("destination", {POOL: region_of(pool)}, print, cuda_major(device))
    parent.send(transport.agent_metadata)
    while True:
        parent.send(_checksums(pool, parent.recv()))


def _checksums(pool: Tensor, blocks: list[int]) -> list[int]:
    sums = pool.view(torch.int64).sum(1).tolist()
    return [sums[block] for block in blocks]
