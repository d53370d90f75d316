"""A real write between two processes, through the transport that the workers use."""

import importlib.metadata
import queue
from collections.abc import Iterator
from statistics import median
from typing import Any

import msgspec
import numpy as np

from cluster.doctor.apart import TIMEOUT_S, run_apart
from cluster.doctor.finding import Finding
from kvtransfer.layout import PoolId
from kvtransfer.messages import Address
from kvtransfer.nixl_transport import NixlTransport, Region
from kvtransfer.paths import TCP
from kvtransfer.transport import TransportEvent, Write, WriteEnded, WriteId

POOL, BLOCKS, BLOCK_BYTES, WRITES = PoolId("target", None), 32, 1 << 20, 5
_OBSTACLES = "Mend what is found below of shared memory and UCX."
_CUDA_IPC = "CUDA IPC needs both workers in one container, on GPUs that can reach each other."


def check(subject: str, on_gpu: bool) -> Iterator[Finding]:
    """This process receives: the kernel may let a parent write to its child, but not a sibling."""
    package = f"nixl-cu{_cuda_major(on_gpu)}"
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        yield Finding("fail", "NIXL", f"{package} is missing.", f"Run `pip install {package}`.")
        return
    yield Finding("ok", "NIXL", f"{package} {version}")
    pool, transport, _ = _start("receiver", 0, on_gpu)
    memory = transport.memory.hex()
    writes, trouble = run_apart(f"{__name__}:write", memory, on_gpu, timeout_s=TIMEOUT_S / 2)
    remedy = f"{_OBSTACLES} {_CUDA_IPC}" if on_gpu else _OBSTACLES
    if trouble:
        yield Finding("fail", subject, f"The writer {trouble}", remedy)
    else:
        yield judge(subject, msgspec.convert(writes, list[WriteEnded]), (pool == 1).all(), remedy)


def judge(subject: str, writes: list[WriteEnded], has_arrived: bool, remedy: str) -> Finding:
    if error := writes[-1].error:
        return Finding("warn", subject, f"Each prompt would be computed twice: {error}", remedy)
    if not has_arrived:
        return Finding("fail", subject, "What arrived is not what was written.", "Reinstall NIXL.")
    rate, path = median(w.bytes_written / w.seconds for w in writes), writes[-1].path
    text = f"{rate / 1e9:.1f} GB/s between two processes, by {path}"
    if path == TCP:
        return Finding("warn", subject, f"{text}, the slowest path.", remedy)
    return Finding("ok", subject, f"{text}.")


def write(memory: str, on_gpu: bool) -> Iterator[WriteEnded]:
    _pool, transport, events = _start("writer", 1, on_gpu)
    blocks, receiver = {POOL: list(range(BLOCKS))}, Address("receiver", "", b"")
    for number in range(WRITES):
        transport.write(Write(WriteId("", number), receiver, bytes.fromhex(memory), blocks, blocks))
        ended = events.get(timeout=TIMEOUT_S)  # lest it outlive a receiver that has crashed
        if not isinstance(ended, WriteEnded):
            raise RuntimeError(ended)
        yield ended
        if ended.error:
            return


def _start(
    name: str, side: int, on_gpu: bool
) -> tuple[Any, NixlTransport, queue.SimpleQueue[TransportEvent]]:
    """A side's pool is filled with its number, and is on its own GPU if there are two."""
    pool: Any = np.full((BLOCKS, BLOCK_BYTES), side, np.uint8)
    address, gpu = pool.ctypes.data, None
    if on_gpu:
        import torch

        torch.cuda.set_device(gpu := side % torch.cuda.device_count())
        pool = torch.from_numpy(pool).cuda()
        torch.cuda.synchronize()
        address = pool.data_ptr()
    events: queue.SimpleQueue[TransportEvent] = queue.SimpleQueue()
    regions = {POOL: Region(address, BLOCKS, BLOCK_BYTES, gpu)}
    return pool, NixlTransport(name, regions, events.put, _cuda_major(on_gpu)), events


def _cuda_major(on_gpu: bool) -> int:
    if not on_gpu:
        return 12  # and PyTorch need not be loaded
    import torch

    from workers.assembly import cuda_major

    return cuda_major(torch.device("cuda"))
