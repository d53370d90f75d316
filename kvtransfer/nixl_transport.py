"""Writes over NIXL's UCX back end, for host and GPU memory alike."""

import contextlib
import importlib
import inspect
import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from kvtransfer.cuda_ipc import UctError, set_up_cuda_ipc
from kvtransfer.layout import BlockIds, PoolId, Slice, Slices
from kvtransfer.messages import Address
from kvtransfer.paths import PathFinder, TransferPath, own_machine
from kvtransfer.transport import AgentReplaced, TransportEvent, TransportFailed, Write, WriteEnded

logger = logging.getLogger(__name__)

MIN_POLL_S, MAX_POLL_S = 0.0002, 0.05
PROGRESS_SLEEP_US = 100_000
MAX_GPU_COPY_WAIT_S = 1.0  # a copy that outlasts this keeps the peer's pools mapped until we exit


class Region(Struct, frozen=True):
    """The memory of one pool."""

    address: int
    blocks: int
    block_bytes: int
    gpu: int | None
    start: int = 0  # the offset of this rank's heads within a whole block, in bytes

    @property
    def slice(self) -> Slice:
        return Slice(self.start, self.start + self.block_bytes)


class _AgentMetadata(Struct, frozen=True):
    """All that a peer needs to write to our pools. A `Grant` carries it, encoded."""

    nixl_metadata: bytes
    regions: dict[PoolId, Region]
    machine: str
    ipc_keys: dict[PoolId, bytes] = {}  # for the pools that a peer on this machine can map


@dataclass
class _Connection:
    """A connection to one rank of a peer, with the writes that are under way on it."""

    peer: Address
    rank: int
    agent_name: bytes
    regions: dict[PoolId, Region]
    peer_path: TransferPath
    mappings: contextlib.ExitStack  # of the peer's GPU pools, which stay allocated until it closes
    # By NIXL's handle, each with the time of its start.
    writes: dict[int, tuple[Write, float]] = field(default_factory=dict)
    closing: bool = False  # it closes once its writes have ended, as only it can report their end


class NixlTransport:
    """The `Transport` of one rank, over NIXL.

    It runs on a thread of its own, because on one host NIXL copies inside the call that posts a
    write.
    """

    def __init__(
        self,
        name: str,
        regions: dict[PoolId, Region],
        report: Callable[[TransportEvent], None],
        cuda_major: int = 12,
    ) -> None:
        # NIXL's public agent spins on a quarter of a core; only its bindings can make it sleep.
        self._nixl: Any = importlib.import_module(f"nixl_cu{cuda_major}._bindings")
        self._agent_names = (f"{name}/{number}" for number in count())
        self._regions = regions
        self._report = report
        self._cuda_ipc = set_up_cuda_ipc(Path(inspect.getfile(self._nixl)).parent)
        self._start_agent()
        self.connections: dict[bytes, _Connection] = {}  # by the peer's `agent_metadata`
        self._jobs: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._run, name="nixl", daemon=True)
        self._thread.start()

    def write(self, write: Write) -> None:
        self._jobs.put(lambda: self._post(write))

    def forget(self, peer: Address) -> None:
        self._jobs.put(lambda: self._close_connections(peer))

    def replace_agent(self) -> None:
        self._jobs.put(self._replace_agent)

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()
        self._stop_agent()

    def _run(self) -> None:
        try:
            self._work()
        except Exception as error:
            self._report(TransportFailed(repr(error)))

    def _work(self) -> None:
        busy_s = time.monotonic()
        while True:
            # Look often at a young write, and seldom at one that hangs.
            poll_s = min(MIN_POLL_S + (time.monotonic() - busy_s) / 20, MAX_POLL_S)
            writing = any(connection.writes for connection in self.connections.values())
            with contextlib.suppress(queue.Empty):
                job = self._jobs.get(timeout=poll_s if writing else None)
                if job is None:
                    return
                job()
                busy_s = time.monotonic()
            self._poll()

    def _poll(self) -> None:
        for agent_metadata, connection in list(self.connections.items()):
            for handle in list(connection.writes):
                self._check(connection, handle, self._agent.getXferStatus)
            if connection.closing and not connection.writes:
                del self.connections[agent_metadata]
                # NIXL drops a peer by itself when a write finds it dead.
                with contextlib.suppress(self._nixl.nixlNotFoundError):
                    self._agent.invalidateRemoteMD(connection.agent_name)
                connection.mappings.close()

    def _start_agent(self) -> None:
        config = self._nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = PROGRESS_SLEEP_US
        config.syncMode = self._nixl.NIXL_THREAD_SYNC_STRICT
        self._agent: Any = self._nixl.nixlAgent(next(self._agent_names), config)
        self._agent.createBackend("UCX", {})
        for region in self._regions.values():
            extent = (region.address, region.blocks * region.block_bytes, region.gpu or 0, "")
            self._agent.registerMem(self._nixl.nixlRegDList(self._segment(region), [extent]), [])
        agent_metadata = _AgentMetadata(
            self._agent.getLocalMD(), self._regions, own_machine(), self._ipc_keys()
        )
        self.agent_metadata = msgspec.msgpack.encode(agent_metadata)
        self._paths = PathFinder()

    def _wait_for_gpu_copies(self) -> None:
        """UCX never unmaps a pool if its agent is stopped during a copy to that pool."""
        deadline_s = time.monotonic() + MAX_GPU_COPY_WAIT_S
        while time.monotonic() < deadline_s and any(
            connection.writes and connection.peer_path.on_gpu
            for connection in self.connections.values()
        ):
            time.sleep(MIN_POLL_S)
            self._poll()

    def _stop_agent(self) -> None:
        writes = {
            handle: write
            for connection in self.connections.values()
            for handle, (write, _) in connection.writes.items()
        }
        for handle in writes:
            self._agent.releaseXferReq(handle)
        connections, self.connections = self.connections, {}
        self._agent = None  # the last reference: this closes its sockets and ends its thread
        for connection in connections.values():
            connection.mappings.close()
        for write in writes.values():
            self._report(WriteEnded(write.id, 0, "the agent was stopped", may_still_arrive=True))

    def _replace_agent(self) -> None:
        self._wait_for_gpu_copies()
        self._stop_agent()
        self._start_agent()
        self._report(AgentReplaced(self.agent_metadata))

    def _post(self, write: Write) -> None:
        try:
            connection = self.connections.get(write.agent_metadata) or self._connect(write)
            sources = self._descriptors(self._regions, write.sources, write.slices)
            destinations = self._descriptors(connection.regions, write.destinations, write.slices)
            handle = self._agent.createXferReq(
                self._nixl.NIXL_WRITE, sources, destinations, connection.agent_name
            )
        except Exception as error:  # NIXL's errors have no common base
            self._close_connections(write.receiver)
            self._report(WriteEnded(write.id, 0, repr(error)))
        else:
            self._paths.begin(handle, connection.peer_path, self._bytes(write))
            connection.writes[handle] = write, time.monotonic()
            self._check(connection, handle, self._agent.postXferReq)

    def _check(self, connection: _Connection, handle: int, call: Callable[[int], Any]) -> None:
        """Post or poll a write with `call`, and report the write if it has ended."""
        try:
            status = call(handle)
        except Exception as error:
            status = repr(error)
        if status == self._nixl.NIXL_IN_PROG:
            return
        write, start_s = connection.writes.pop(handle)
        self._agent.releaseXferReq(handle)
        seconds, succeeded = time.monotonic() - start_s, status == self._nixl.NIXL_SUCCESS
        path = self._paths.end(handle, succeeded)
        if succeeded:
            self._report(WriteEnded(write.id, self._bytes(write), seconds=seconds, path=path))
        else:
            connection.closing = True
            self._report(WriteEnded(write.id, 0, str(status), may_still_arrive=True))

    def _connect(self, write: Write) -> _Connection:
        for old in self.connections.values():
            if (old.peer, old.rank) == (write.receiver, write.rank):
                old.closing = True  # it leads to an agent that the rank has replaced
        agent_metadata = msgspec.msgpack.decode(write.agent_metadata, type=_AgentMetadata)
        agent_name = self._agent.loadRemoteMD(agent_metadata.nixl_metadata)
        on_gpu = any(region.gpu is not None for region in agent_metadata.regions.values())
        peer_path = TransferPath(agent_metadata.machine, on_gpu)
        connection = _Connection(
            write.receiver,
            write.rank,
            agent_name,
            agent_metadata.regions,
            peer_path,
            self._map_pools(agent_metadata),
        )
        self.connections[write.agent_metadata] = connection
        return connection

    def _ipc_keys(self) -> dict[PoolId, bytes]:
        keys: dict[PoolId, bytes] = {}
        for pool, region in self._regions.items():
            if self._cuda_ipc and region.gpu is not None:
                try:
                    size = region.blocks * region.block_bytes
                    keys[pool] = self._cuda_ipc.export(region.address, size)
                except UctError as error:
                    logger.warning("A KV pool cannot be shared by CUDA IPC: %s", error)
        return keys

    def _map_pools(self, peer: _AgentMetadata) -> contextlib.ExitStack:
        """Map a same-host peer's GPU pools once, or UCX would map them for every write."""
        mappings = contextlib.ExitStack()
        if self._cuda_ipc and peer.machine == own_machine():
            for pool, key in peer.ipc_keys.items():
                try:
                    mappings.enter_context(self._cuda_ipc.mapped(key, peer.regions[pool].address))
                except UctError as error:  # UCX takes another path to a GPU that is out of reach
                    logger.warning(
                        "A peer's KV pool cannot be mapped, so writes are slower: %s", error
                    )
        return mappings

    def _bytes(self, write: Write) -> int:
        total = 0
        for pool, blocks in write.sources.items():
            start, end = write.slices.get(pool, self._regions[pool].slice)
            total += len(blocks) * (end - start)
        return total

    def _close_connections(self, peer: Address) -> None:
        for connection in self.connections.values():
            if connection.peer == peer:
                connection.closing = True

    def _descriptors(self, regions: dict[PoolId, Region], blocks: BlockIds, slices: Slices) -> Any:
        """Return NIXL's list of one (address, length, device) for each block."""
        rows = []
        for pool, ids in blocks.items():
            region = regions[pool]
            start, end = slices.get(pool, region.slice)
            first, stride = region.address + start - region.start, region.block_bytes
            rows += [(first + block * stride, end - start, region.gpu or 0) for block in ids]
        return self._nixl.nixlXferDList(self._segment(region), np.array(rows, dtype=np.uint64))

    def _segment(self, region: Region) -> Any:
        return self._nixl.DRAM_SEG if region.gpu is None else self._nixl.VRAM_SEG
