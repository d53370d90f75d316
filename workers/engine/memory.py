"""How much of its device's memory a rank may still take, and how much some work needs."""

import contextlib
import gc
import logging
import resource
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from workers.config.settings import WorkerConfig
from workers.system.cgroups import bytes_under_each_limit
from workers.system.freed_memory import return_freed_memory

logger = logging.getLogger(__name__)

USABLE = 0.9  # the rest is for fragments, and for what libraries take behind PyTorch's back
KV_SHARE_OF_HOST = 0.25
MAX_DEFAULT_HOST_KV_BYTES = 4 << 30  # more than a CPU worker can decode from
# A dead worker's pools are freed once its senders have unmapped them. The slowest to do so is one
# whose write hangs, which takes 30 s to be noticed and up to 20 s more to be stopped.
MAX_WAIT_FOR_SHARE_S = 60.0
SHARE_POLL_S = 0.5
GPU_OVERHEAD_BYTES = 2 << 30  # allowed for a rank's CUDA context and NCCL's buffers


class Memory(ABC):
    """The memory of the device that a rank runs on."""

    default_kv_bytes = float("inf")  # the most that the pools take, unless they are told to
    is_shared = False  # by a worker's ranks, so that more of them would bring no more

    @abstractmethod
    def room_bytes(self) -> int: ...

    def wait_for_room(self, wanted_bytes: int) -> int:
        """Return `room_bytes`, after any wait that could bring it closer to `wanted_bytes`."""
        return self.room_bytes()

    @abstractmethod
    def peak_bytes(self, work: Callable[[], None]) -> int:
        """The most memory that `work` takes, beyond what was in use before it."""


def memory_of(config: WorkerConfig, device: torch.device, share: float, tp_size: int) -> Memory:
    if device.type != "cuda":
        return CpuMemory(share, tp_size)
    utilization = config.gpu_memory_utilization or USABLE
    # Beside a cache of a given size, a lower one could only refuse what would have fitted.
    return GpuMemory(
        device, share, max(utilization, USABLE) if config.kv_cache_tokens else utilization
    )


def available_host_bytes() -> int:
    """Past a container's limit the kernel kills, however much the machine has left."""
    return max(0, min([psutil.virtual_memory().available, *bytes_under_each_limit()]))


class CpuMemory(Memory):
    """The host's memory, within any container's limit."""

    is_shared = True

    def __init__(self, share: float, tp_size: int) -> None:
        self._tp_size = tp_size
        own = psutil.virtual_memory().total * share
        self.default_kv_bytes = min(own * KV_SHARE_OF_HOST, MAX_DEFAULT_HOST_KV_BYTES)

    def room_bytes(self) -> int:
        return int(available_host_bytes() * USABLE / self._tp_size)

    def peak_bytes(self, work: Callable[[], None]) -> int:
        return_freed_memory()  # or the work would reuse it, and seem to need less
        # Where the kernel will not forget the last peak, the result only errs on the safe side.
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
        before = psutil.Process().memory_info().rss
        work()
        # Not VmHWM, which gVisor lacks. This is at least the parent's size, which errs safely too.
        return max(0, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before)


class GpuMemory(Memory):
    """A rank's `share` of a GPU, of which it fills at most `utilization`."""

    def __init__(self, device: torch.device, share: float, utilization: float = USABLE) -> None:
        self._device, self._share, self._utilization = device, share, utilization
        self._foreign_bytes = self._held_bytes()  # another engine in this process may hold some
        self._has_given_up = False

    def room_bytes(self) -> int:
        return min(self._share_and_free_bytes())

    def wait_for_room(self, wanted_bytes: int) -> int:
        """Wait, within a bound, while other processes hold memory that this rank needs."""
        if self._has_given_up or not (missing := self._missing_bytes(wanted_bytes)):
            return self.room_bytes()
        logger.warning(
            "Waiting up to %g s for %.1f GiB of this worker's share of its GPU, which is in use."
            " The pools of a worker that has ended are freed when its peers notice.",
            MAX_WAIT_FOR_SHARE_S,
            missing / 2**30,
        )
        deadline_s = time.monotonic() + MAX_WAIT_FOR_SHARE_S
        while missing and time.monotonic() < deadline_s:
            missing = self._missing_bytes(wanted_bytes)
            time.sleep(SHARE_POLL_S)  # after the last look too, since pools are freed one by one
        if missing:
            self._has_given_up = True
            logger.warning(
                "Going on without %.1f GiB of this worker's share of its GPU, so its KV cache may"
                " be smaller. Restart the worker once that memory is free.",
                missing / 2**30,
            )
        return self.room_bytes()

    def peak_bytes(self, work: Callable[[], None]) -> int:
        before = self._held_bytes()
        torch.cuda.reset_peak_memory_stats(self._device)
        work()
        peak = torch.cuda.max_memory_reserved(self._device)
        self._held_bytes()  # which gives back what the work has left
        return peak - before

    def _share_and_free_bytes(self) -> tuple[int, int]:
        """The two bounds on the room: what is left of the rank's share, and of the whole GPU."""
        own = self._held_bytes() - self._foreign_bytes
        free, total = torch.cuda.mem_get_info(self._device)
        left_of_share = total * self._share * self._utilization - own
        return int(left_of_share), int(free * max(self._utilization, USABLE))

    def _missing_bytes(self, wanted_bytes: int) -> int:
        """How much of the share other processes hold, or 0 if the rank can do without it."""
        share, free = self._share_and_free_bytes()
        if free >= min(wanted_bytes, share - GPU_OVERHEAD_BYTES):
            return 0
        return share - free

    def _held_bytes(self) -> int:
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(self._device)
