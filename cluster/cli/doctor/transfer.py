"""Real writes over NIXL between two processes, on this machine's loopback."""

import importlib
import importlib.metadata
import os
import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np

from cluster.cli.doctor.child_process import TIMEOUT_S, run_in_child
from cluster.cli.doctor.finding import Finding
from kvtransfer.paths import TCP, UNKNOWN, PathFinder, TransferPath, own_machine
from workers.engine.allocator import use_ipc_capable_allocator

BYTES, WRITES = 32 << 20, 5
WRITER_TIMEOUT_S = TIMEOUT_S / 2
_OBSTACLES = "Mend what is found below of shared memory and UCX."
_CUDA_IPC = "CUDA IPC needs both workers in one container, on GPUs that can reach each other."


class _Endpoint:
    """One end of the test transfer: a NIXL agent and its registered buffer.

    The buffer is filled with the end's number, and is on a GPU of its own if there are two.
    """

    def __init__(self, number: int, cuda_major: int, on_gpu: bool) -> None:
        self.buffer: Any = np.full(BYTES, number, np.uint8)
        self.extent = self.buffer.ctypes.data, BYTES, 0
        if on_gpu:
            import torch

            gpu = number % torch.cuda.device_count()
            torch.cuda.set_device(gpu)
            self.buffer = torch.from_numpy(self.buffer).cuda()
            torch.cuda.synchronize()
            self.extent = self.buffer.data_ptr(), BYTES, gpu
        self.nixl = nixl = importlib.import_module(f"nixl_cu{cuda_major}._bindings")
        self.segment = nixl.VRAM_SEG if on_gpu else nixl.DRAM_SEG
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = 100_000  # or it spins, and takes a core from the write
        self.agent = nixl.nixlAgent(f"doctor-{number}", config)
        self.agent.createBackend("UCX", {})
        self.agent.registerMem(nixl.nixlRegDList(self.segment, [(*self.extent, "")]), [])

    def write(self, peer: bytes, extent: list[int]) -> None:
        ends = (self.nixl.nixlXferDList(self.segment, [tuple(e)]) for e in (self.extent, extent))
        handle = self.agent.createXferReq(self.nixl.NIXL_WRITE, *ends, peer)
        status, give_up_s = self.agent.postXferReq(handle), time.monotonic() + TIMEOUT_S
        # Bounded, lest it outlive a receiver that has crashed.
        while status == self.nixl.NIXL_IN_PROG and time.monotonic() < give_up_s:
            time.sleep(0.0002)
            status = self.agent.getXferStatus(handle)
        if status != self.nixl.NIXL_SUCCESS:
            raise RuntimeError(status)
        self.agent.releaseXferReq(handle)


def check(subject: str, on_gpu: bool) -> Iterator[Finding]:
    """Receive writes from a child process, and report their speed and path.

    The child writes, as the kernel may let a parent write to its child, but not to a sibling.
    """
    _keep_to_loopback()
    use_ipc_capable_allocator()  # as a worker does
    cuda_major = _cuda_major(on_gpu)
    package = f"nixl-cu{cuda_major}"
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        yield Finding("fail", "NIXL", f"{package} is missing.", f"Run `pip install {package}`.")
        return
    yield Finding("ok", "NIXL", f"{package} {version}")
    endpoint = _Endpoint(0, cuda_major, on_gpu)
    arguments = endpoint.agent.getLocalMD().hex(), endpoint.extent, cuda_major, on_gpu
    writes, error = run_in_child(f"{__name__}:write", *arguments, timeout_s=WRITER_TIMEOUT_S)
    remedy = f"{_OBSTACLES} {_CUDA_IPC}" if on_gpu else _OBSTACLES
    if error:
        yield Finding("fail", subject, f"The writer {error}", remedy)
    elif not (endpoint.buffer == 1).all():
        yield Finding("fail", subject, "What arrived is not what was written.", "Reinstall NIXL.")
    else:
        rate, path = BYTES / median(seconds for seconds, _ in writes), writes[-1][1]
        text = f"{rate / 1e9:.1f} GB/s between two processes"
        if path == TCP:
            yield Finding("warn", subject, f"{text}, by tcp, the slowest transport.", remedy)
        elif path == UNKNOWN:
            yield Finding("note", subject, f"{text}. This kernel does not tell by what transport.")
        else:
            yield Finding("ok", subject, f"{text}, by {path}.")


def write(
    metadata: str, extent: list[int], cuda_major: int, on_gpu: bool
) -> Iterator[tuple[float, str]]:
    """Write to the parent's buffer, and yield the seconds and the path of each write."""
    endpoint = _Endpoint(1, cuda_major, on_gpu)
    paths = PathFinder()
    peer_path = TransferPath(own_machine(), on_gpu)
    peer = endpoint.agent.loadRemoteMD(bytes.fromhex(metadata))
    for number in range(WRITES):
        paths.begin(number, peer_path, BYTES)
        start_s = time.monotonic()
        endpoint.write(peer, extent)
        yield time.monotonic() - start_s, paths.end(number, succeeded=True)


def _keep_to_loopback() -> None:
    """Confine UCX to loopback, and allow TCP there.

    UCX connects over a network even to use shared memory, so TCP must stand in for RDMA.
    """
    os.environ["UCX_NET_DEVICES"] = "lo"
    setting = os.environ.get("UCX_TLS", "all")
    if setting.startswith("^"):
        banned = ",".join(name for name in setting[1:].split(",") if name != "tcp")
        os.environ["UCX_TLS"] = f"^{banned}" if banned else "all"
    elif setting != "all":
        os.environ["UCX_TLS"] = f"{setting},tcp"


def _cuda_major(on_gpu: bool) -> int:
    """Return the CUDA version of the NIXL build to use.

    This loads PyTorch before NIXL, as a worker does, since their libraries can clash.
    """
    import torch

    # The build for 12 serves host memory too.
    return int(str(torch.version.cuda).partition(".")[0]) if on_gpu else 12
