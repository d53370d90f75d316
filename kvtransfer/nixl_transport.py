"""Writes over NIXL's UCX back end, for host and GPU memory alike."""

import contextlib
import importlib
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from kvtransfer.layout import BlockIds, PoolId
from kvtransfer.messages import Address
from kvtransfer.transport import Write, WriteEnded

POLL_INTERVAL_S = 0.0002
PROGRESS_SLEEP_US = 100_000


class Region(Struct, frozen=True):
    """The memory of one pool."""

    address: int
    blocks: int
    block_bytes: int
    gpu: int | None


class _Memory(Struct, frozen=True):
    metadata: bytes
    regions: dict[PoolId, Region]


@dataclass(frozen=True)
class _Peer:
    agent_name: bytes
    regions: dict[PoolId, Region]


class NixlTransport:
    """Runs on a thread of its own, because on one host NIXL copies inside the call that posts."""

    def __init__(
        self,
        name: str,
        regions: dict[PoolId, Region],
        report: Callable[[WriteEnded], None],
        cuda_major: int = 12,
    ) -> None:
        # NIXL's public agent spins on a quarter of a core; only its bindings can make it sleep.
        self._nixl: Any = importlib.import_module(f"nixl_cu{cuda_major}._bindings")
        self._regions = regions
        self._report = report
        self._agent = self._start_agent(name)
        self.memory = msgspec.msgpack.encode(_Memory(self._agent.getLocalMD(), regions))
        self._peers: dict[Address, _Peer] = {}
        self._active: dict[int, Write] = {}
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="nixl", daemon=True)
        self._thread.start()

    def write(self, write: Write) -> None:
        self._jobs.put(lambda: self._post(write))

    def forget(self, peer: Address) -> None:
        self._jobs.put(lambda: self._disconnect(peer))

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()
        self._agent = None

    def _start_agent(self, name: str) -> Any:
        config = self._nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = PROGRESS_SLEEP_US
        config.syncMode = self._nixl.NIXL_THREAD_SYNC_STRICT
        agent = self._nixl.nixlAgent(name, config)
        agent.createBackend("UCX", {})
        for region in self._regions.values():
            extent = (region.address, region.blocks * region.block_bytes, region.gpu or 0, "")
            agent.registerMem(self._nixl.nixlRegDList(self._segment(region), [extent]), [])
        return agent

    def _run(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=POLL_INTERVAL_S if self._active else None)
            except queue.Empty:
                pass
            else:
                if job is None:
                    return
                job()
            for handle in list(self._active):
                self._check(handle, self._agent.getXferStatus)

    def _post(self, write: Write) -> None:
        try:
            peer = self._connect(write)
            sources = self._descriptors(self._regions, write.sources)
            destinations = self._descriptors(peer.regions, write.destinations)
            handle = self._agent.createXferReq(
                self._nixl.NIXL_WRITE, sources, destinations, peer.agent_name
            )
        except Exception as error:  # NIXL's errors have no common base
            self._report(WriteEnded(write.id, 0, repr(error)))
        else:
            self._active[handle] = write
            self._check(handle, self._agent.postXferReq)

    def _check(self, handle: int, call: Callable[[int], Any]) -> None:
        write = self._active[handle]
        try:
            status = call(handle)
        except Exception as error:
            status = error
        if status == self._nixl.NIXL_IN_PROG:
            return
        del self._active[handle]
        self._agent.releaseXferReq(handle)
        if status == self._nixl.NIXL_SUCCESS:
            sizes = (len(ids) * self._regions[p].block_bytes for p, ids in write.sources.items())
            self._report(WriteEnded(write.id, sum(sizes)))
        else:
            self._report(WriteEnded(write.id, 0, repr(status)))

    def _connect(self, write: Write) -> _Peer:
        if write.receiver not in self._peers:
            memory = msgspec.msgpack.decode(write.memory, type=_Memory)
            agent_name = self._agent.loadRemoteMD(memory.metadata)
            self._peers[write.receiver] = _Peer(agent_name, memory.regions)
        return self._peers[write.receiver]

    def _disconnect(self, address: Address) -> None:
        if peer := self._peers.pop(address, None):
            # NIXL drops a peer by itself when a write finds it dead.
            with contextlib.suppress(self._nixl.nixlNotFoundError):
                self._agent.invalidateRemoteMD(peer.agent_name)

    def _descriptors(self, regions: dict[PoolId, Region], blocks: BlockIds) -> Any:
        """One (address, length, device) for each block."""
        rows = []
        for pool, ids in blocks.items():
            region = regions[pool]
            size = region.block_bytes
            rows += [(region.address + block * size, size, region.gpu or 0) for block in ids]
        return self._nixl.nixlXferDList(self._segment(region), np.array(rows, dtype=np.uint64))

    def _segment(self, region: Region) -> Any:
        return self._nixl.DRAM_SEG if region.gpu is None else self._nixl.VRAM_SEG
