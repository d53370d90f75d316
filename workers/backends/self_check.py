"""Baton's own kernels are compared with their references, on the device, before they are used."""

import logging
from collections.abc import Callable

import torch

logger = logging.getLogger(__name__)


@torch.inference_mode()
def kernel_problem(kernel: str, count_wrong_rows: Callable[[], int]) -> str | None:
    """Run a comparison, and log and return what is wrong with the kernel, if anything."""
    try:
        if not (wrong := count_wrong_rows()):
            return None
        problem = f"{kernel} differs from its reference in {wrong} rows"
    except Exception as error:  # a compiler has many ways to fail
        problem = f"{kernel} cannot run: {error!r}"
    logger.warning("Using PyTorch's slower operators, since %s", problem)
    return problem
