"""Which GPU these tests have: the machine's own, or else the emulated one."""

import os

import torch

from tests import emulated_gpu

IS_EMULATED = emulated_gpu.VARIABLE in os.environ or not torch.cuda.is_available()


def prepare():
    """A process that a test has started calls this first."""
    if IS_EMULATED:
        emulated_gpu.install()
