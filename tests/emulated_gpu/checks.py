"""What surrounds each test on the emulated GPU."""

import contextlib
from importlib.util import find_spec

import torch

from tests import emulated_gpu
from tests.emulated_gpu.card import Violation, card
from tests.support.requirements import require


def emulator():
    """It is removed afterwards, so that the tests of other folders see no GPU."""
    require(find_spec("flashinfer"), "`make test` installs FlashInfer's Python")
    return emulated_gpu.installed()


@contextlib.contextmanager
def no_violations():
    """Fails for one that was caught, was raised on another thread, or was still in a stream."""
    card.violations.clear()
    card.new_activity()
    try:
        yield
    finally:
        drain_streams()
    assert not card.violations, card.violations[0]


def drain_streams():
    while True:
        with contextlib.suppress(Violation):  # which the card keeps
            return torch.cuda.synchronize()
