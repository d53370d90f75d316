"""Measures what this device can do at best."""

import statistics
import time
from collections.abc import Callable

import torch

from workers.backends.fp8 import FP8

ROUNDS, CALLS_PER_ROUND = 7, 5


def copy_bytes_per_s(device: torch.device, size: int) -> float:
    """Measure a large copy, counting each byte once. The memory reads and writes twice that."""
    source, destination = torch.randn(2, size // 4, device=device)
    return size / _median_s(device, lambda: destination.copy_(source))


def matrix_flops_per_s(device: torch.device, dtype: torch.dtype, side: int) -> float:
    a, b = torch.randn(2, side, side, device=device, dtype=dtype)
    return 2 * side**3 / _median_s(device, lambda: a @ b.T)


def fp8_matrix_flops_per_s(device: torch.device, side: int) -> float:
    """Measure the card's quickest FP8 product: one scale for each matrix, and fast accumulation."""
    a, b = torch.randn(2, side, side, device=device, dtype=torch.bfloat16).to(FP8)
    one = torch.ones((), device=device)

    def multiply() -> torch.Tensor:
        return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)

    return 2 * side**3 / _median_s(device, multiply)


def _median_s(device: torch.device, work: Callable[[], object]) -> float:
    times_s = []
    for _ in range(ROUNDS):
        start_s = time.perf_counter()
        for _ in range(CALLS_PER_ROUND):
            work()
        torch.get_device_module(device).synchronize()
        times_s.append((time.perf_counter() - start_s) / CALLS_PER_ROUND)
    return statistics.median(times_s)
