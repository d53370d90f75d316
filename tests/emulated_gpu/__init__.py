"""An emulated GPU, on which the CUDA back end runs unchanged and computes real values on the CPU.

PyTorch reports a `cuda:0`. Work launched on it waits in its stream until the host synchronizes, as
it would on the slowest possible card, so whatever fails to wait meets stale data. What CUDA
forbids, or leaves undefined, raises `card.Violation`.

It needs a C++ compiler. Triton kernels are interpreted in their own tests, and elsewhere quicker
code stands in for the costly ones. It counts PyTorch's operators, but gives no times. Nor can it
show another process on the card, or an event that completes while it is polled.

This module imports nothing heavy, since a test may load it into every process of a Ray cluster.
"""

import atexit
import contextlib
import os
from unittest import mock

from tests.emulated_gpu.imports import after_import

# Set while the emulator is installed, so that a child process knows to install it too.
VARIABLE = "BATON_EMULATED_GPU"
_is_installed = False


@contextlib.contextmanager
def installed():
    """Each library is patched when it is imported, so the product's order of imports is kept."""
    global _is_installed
    hooks = {
        "torch": "runtime:patch_torch",
        "flashinfer": "flashinfer_modules:patch_flashinfer",
        "triton": "triton_kernels:patch_triton",
        "nixl_cu12._bindings": "runtime:patch_nixl",
        "nixl_cu13._bindings": "runtime:patch_nixl",
    }
    with contextlib.ExitStack() as stack:
        # Without a list, FlashInfer would ask the driver which cards there are.
        variables = {VARIABLE: "1", "FLASHINFER_CUDA_ARCH_LIST": "9.0a"}
        stack.enter_context(mock.patch.dict(os.environ, variables))
        for module, patcher in hooks.items():
            stack.enter_context(after_import(module, f"{__name__}.{patcher}"))
        _is_installed = True
        try:
            yield
        finally:
            _is_installed = False


def install():
    """For the rest of this process's life."""
    if not _is_installed:
        stack = contextlib.ExitStack()
        stack.enter_context(installed())
        atexit.register(stack.close)  # before the interpreter has taken PyTorch apart
