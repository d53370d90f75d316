"""Times writes of scattered blocks to another process: by our transport, and by bare NIXL."""

import queue
import random
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch
from torch import Tensor

from benchmarks.device.child import child
from kvtransfer.layout import PoolId
from kvtransfer.messages import Address
from kvtransfer.nixl_transport import NixlTransport
from kvtransfer.transport import TransportEvent, Write, WriteEnded, WriteId
from workers.assembly import cuda_major, region_of

POOL = PoolId("target", None)
RUNS = 45


def write_bytes_per_s(device: torch.device, blocks: int, block_bytes: int) -> tuple[float, float]:
    """Ours, then that of NIXL's calls alone in a busy loop."""
    pool = torch.randint(256, (2 * blocks, block_bytes), dtype=torch.uint8, device=device)
    events: queue.SimpleQueue[TransportEvent] = queue.SimpleQueue()
    transport = NixlTransport("source", {POOL: region_of(pool)}, events.put, cuda_major(device))
    sources, destinations = (random.Random(s).sample(range(len(pool)), blocks) for s in (0, 1))
    with child(_receive, device, pool.shape) as receiver:
        memory, peer = receiver.recv(), Address("destination", "", b"")
        write = Write(WriteId("benchmark", 0), peer, memory, {POOL: sources}, {POOL: destinations})

        def ours() -> None:
            transport.write(write)
            assert events.get() == WriteEnded(write.id, blocks * block_bytes)

        ours()
        receiver.send(destinations)
        assert receiver.recv() == _checksums(pool[sources]), "the bytes did not arrive"
        times_s = _medians_s(ours, _bare(transport, write))
        transport.close()
    return blocks * block_bytes / times_s[0], blocks * block_bytes / times_s[1]


def _bare(transport: NixlTransport, write: Write) -> Callable[[], None]:
    """The same agent and descriptors, without our thread, its queues and its sleeps."""
    nixl, agent, peer = transport._nixl, transport._agent, transport.connections[write.memory]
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
    parent.send(transport.memory)
    while True:
        parent.send(_checksums(pool[parent.recv()]))


def _checksums(blocks: Tensor) -> list[int]:
    return blocks.view(torch.int64).sum(1).tolist()
