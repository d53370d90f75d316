"""What this device can do at best."""

import statistics
import time
from collections.abc import Callable

import torch


def copy_bytes_per_s(device: torch.device, size: int) -> float:
    """Of a large copy, counting each byte once. The memory reads and writes twice that."""
    source, destination = torch.randn(2, size // 4, device=device)
    return size / _median_s(device, lambda: destination.copy_(source))


def matrix_flops_per_s(device: torch.device, dtype: torch.dtype, side: int) -> float:
    a, b = torch.randn(2, side, side, device=device, dtype=dtype)
    return 2 * side**3 / _median_s(device, lambda: a @ b.T)


def _median_s(device: torch.device, work: Callable[[], object], calls: int = 5) -> float:
    times_s = []
    for _ in range(7):
        start_s = time.perf_counter()
        for _ in range(calls):
            work()
        torch.get_device_module(device).synchronize()
        times_s.append((time.perf_counter() - start_s) / calls)
    return statistics.median(times_s)
