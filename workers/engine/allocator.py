"""Keeps PyTorch's CUDA allocator to memory that other workers can write to by CUDA IPC."""

import logging
import os
import re

logger = logging.getLogger(__name__)

# PyTorch reads the first of these that is set, whatever it was built for.
VARIABLES = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"

# With either option, memory does not come from `cudaMalloc` and has no legacy IPC handle. UCX then
# sends KV through the host and TCP, and says nothing.
_OVERRIDES = {
    r"expandable_segments\s*:\s*True": "expandable_segments:False",
    r"backend\s*:\s*cudaMallocAsync": "backend:native",
}


def use_ipc_capable_allocator() -> None:
    """Override the allocator options that rule out CUDA IPC, and keep the rest.

    Call it before PyTorch is imported, which fixes the allocator's back end for good.
    """
    for variable in VARIABLES:
        original = settings = os.environ.get(variable, "")
        for pattern, replacement in _OVERRIDES.items():
            settings = re.sub(pattern, replacement, settings)
        if settings != original:
            os.environ[variable] = settings
            logger.warning("Using %s=%s, so that KV can move by CUDA IPC", variable, settings)
