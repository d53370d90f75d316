"""Every test here runs on the machine's GPU, or on the emulated one if it has none."""

import contextlib

import pytest
import torch

from tests.emulated_gpu import flashinfer_modules
from tests.emulated_gpu.checks import emulator, no_violations
from tests.gpu import kernels
from tests.gpu.device import IS_EMULATED
from tests.gpu.waits import forbid_waits_in_launch
from tests.support.garbage import frozen_heap


@pytest.fixture(scope="package", autouse=True)
def gpu():
    with emulator() if IS_EMULATED else contextlib.nullcontext(), frozen_heap() as freeze:
        yield freeze


@pytest.fixture(autouse=True)
def checks(request, gpu):
    if need := request.node.get_closest_marker("needs_card"):
        count = need.kwargs.get("count", 1)
        if IS_EMULATED or torch.cuda.device_count() < count:
            pytest.skip(f"needs {'a card' if count == 1 else f'{count} cards'}: {need.args[0]}")
    gpu()
    built_before = set(flashinfer_modules.built)
    with no_violations() if IS_EMULATED else contextlib.nullcontext():
        yield
    if built := flashinfer_modules.built - built_before:
        assert built <= kernels.names(), "a card would have to wait for this: add it to kernels.py"


@pytest.fixture
def make_rig(make_rig):
    """On the emulator, no step of any test may wait for the device as it is launched."""

    def make(*arguments, **options):
        rig = make_rig(*arguments, **{"device": "cuda"} | options)
        for engine in rig.engines if IS_EMULATED else ():
            forbid_waits_in_launch(engine)
        return rig

    return make


@pytest.fixture
def replays(monkeypatch):
    """A list that gets each graph as it is replayed."""
    replay, graphs = torch.cuda.CUDAGraph.replay, []

    def replay_and_note(graph):
        graphs.append(graph)
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", replay_and_note)
    return graphs
