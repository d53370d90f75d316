"""`ProcessGroupNCCL` on Gloo. A collective is in its stream's order, and a graph can capture it."""

from types import SimpleNamespace

from torch import distributed

from tests.emulated_gpu.card import Violation
from tests.emulated_gpu.tensors import launch

_ALREADY_ORDERED = SimpleNamespace(wait=lambda: True)


class ProcessGroupNCCL:
    """Unlike NCCL, it lets ranks share a card, so that they can be threads of one test."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        gloo = distributed.ProcessGroupGloo
        own = gloo._Options()
        own._timeout, own._devices = options._timeout, [gloo.create_device(hostname="127.0.0.1")]
        self._gloo = gloo(store, rank, size, own)

    def allreduce(self, tensors):
        return self._launch("allreduce", tensors, tensors)

    def broadcast(self, tensors):
        return self._launch("broadcast", tensors, tensors)

    def allgather(self, outputs, inputs):
        return self._launch("allgather", inputs, outputs, inputs)

    def _launch(self, name, inputs, *arguments):
        if not all(tensor.is_cuda and tensor.is_contiguous() for tensor in inputs):
            raise Violation(f"NCCL's {name} takes contiguous tensors on the device")
        collective = getattr(self._gloo, name)
        launch(name, lambda *own: collective(*own).wait(), *arguments, is_collective=True)
        return _ALREADY_ORDERED
