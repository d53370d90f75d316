"""Baton's own kernels are compared with their references, on the device, before they are used."""

from collections.abc import Callable

import torch


@torch.inference_mode()
def kernel_problem(kernel: str, count_wrong_rows: Callable[[], int]) -> str | None:
    """Run a comparison, and say what is wrong with the kernel, if anything."""
    try:
        wrong = count_wrong_rows()
    except Exception as error:  # a compiler has many ways to fail
        return f"{kernel} cannot run: {error!r}"
    return f"{kernel} differs from its reference in {wrong} rows" if wrong else None
