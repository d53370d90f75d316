"""Finds which path carried a write: TCP, RDMA, CUDA IPC or shared memory.

UCX falls back to TCP in silence and NIXL cannot be asked, so we watch the kernel's counters during
a connection's first write.
"""

import contextlib
import ctypes
import os
import re
import socket
import struct
from dataclasses import dataclass
from pathlib import Path

from kvtransfer.processes import own_process

TCP, RDMA, CUDA_IPC, SHARED_MEMORY, UNKNOWN = "tcp", "rdma", "cuda ipc", "shared memory", "unknown"
RDMA_DEVICES = Path("/sys/class/infiniband")
MIN_DETECTABLE_BYTES = 4096  # UCX's handshake crosses TCP, whatever carries the write

_TCP_INFO = struct.Struct("B119xQ")  # tcpi_state and tcpi_bytes_acked
_ESTABLISHED = 1
# PyDLL keeps the GIL, which a busy engine would be slow to give back after each call.
_libc = ctypes.PyDLL(None)


def own_machine() -> str:
    return own_process().host.split()[0]


@dataclass
class TransferPath:
    """The path that writes to one peer take. `path` is empty until a write has shown it."""

    machine: str  # the peer's
    on_gpu: bool
    path: str = ""


@dataclass
class _Counters:
    """The kernel's counts of bytes sent, as they stood when a write began."""

    tcp_before: dict[int, int]
    rdma_before: int
    other_peers_bytes: int  # of writes to other peers meanwhile, which the counters also see


class PathFinder:
    """Fills in each peer's `TransferPath` from the kernel's counters.

    It must be told of all of an agent's writes. It reads no counter once their paths are known.
    """

    def __init__(self) -> None:
        self._older_sockets = tcp_bytes_sent().keys()  # older than the agent, as those of Gloo are
        self._writes: dict[int, tuple[TransferPath, int]] = {}
        self._counters: dict[int, _Counters] = {}

    def begin(self, handle: int, peer_path: TransferPath, size: int) -> None:
        for other_handle, counters in self._counters.items():
            other_path, _ = self._writes[other_handle]
            if other_path is not peer_path:
                counters.other_peers_bytes += size
        if not peer_path.path and size >= MIN_DETECTABLE_BYTES:
            other_peers_bytes = sum(
                n for other, n in self._writes.values() if other is not peer_path
            )
            self._counters[handle] = _Counters(
                self._own_sockets(), rdma_bytes_sent(), other_peers_bytes
            )
        self._writes[handle] = peer_path, size

    def end(self, handle: int, succeeded: bool) -> str:
        """Return the path to the write's peer, or an empty string if it is still unknown."""
        peer_path, size = self._writes.pop(handle)
        counters = self._counters.pop(handle, None)
        if counters and succeeded and not peer_path.path:
            peer_path.path = _classify(peer_path, size, counters, self._own_sockets())
        return peer_path.path

    def _own_sockets(self) -> dict[int, int]:
        return {
            inode: sent
            for inode, sent in tcp_bytes_sent().items()
            if inode not in self._older_sockets
        }


def _classify(
    peer_path: TransferPath, size: int, counters: _Counters, sockets: dict[int, int]
) -> str:
    if sockets and not any(sockets.values()):
        return UNKNOWN  # a sandbox's kernel, which does not count
    tcp_bytes = sum(sent - counters.tcp_before.get(inode, 0) for inode, sent in sockets.items())
    if tcp_bytes >= size:
        # If writes to other peers could account for them, a later write must tell.
        return TCP if tcp_bytes >= counters.other_peers_bytes + size / 2 else ""
    if peer_path.machine != own_machine() or rdma_bytes_sent() - counters.rdma_before >= size:
        return RDMA
    return CUDA_IPC if peer_path.on_gpu else SHARED_MEMORY


def tcp_bytes_sent() -> dict[int, int]:
    """Return the bytes sent on each inheritable TCP connection, by its inode.

    UCX's sockets are inheritable, and ZeroMQ's and Ray's are not.
    """
    (slots,) = re.findall(rb"\nFDSize:\s*(\d+)", Path("/proc/self/status").read_bytes())
    sent = {}
    for fd in range(int(slots)):
        info, size = ctypes.create_string_buffer(_TCP_INFO.size), ctypes.c_int(_TCP_INFO.size)
        if _libc.getsockopt(fd, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size)) == 0:
            state, acknowledged = _TCP_INFO.unpack(info.raw)
            with contextlib.suppress(OSError):  # it has just been closed
                if state == _ESTABLISHED and os.get_inheritable(fd):
                    sent[os.fstat(fd).st_ino] = acknowledged
    return sent


def rdma_bytes_sent() -> int:
    """Return the bytes that the whole machine has sent over RDMA."""
    words = 0
    for counter in RDMA_DEVICES.glob("*/ports/*/counters/port_xmit_data"):
        with contextlib.suppress(OSError, ValueError):  # not every driver keeps it
            words += int(counter.read_text())
    return 4 * words
