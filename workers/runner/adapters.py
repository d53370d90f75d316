"""Swaps LoRA adapters into the device's slots, and tells the products each row's slot.

The ingress turns an adapter's name into a digest, which travels in the `Prompt`. The scheduler's
`AdapterSlots` gives that a slot, each `Batch` names its rows' slots, and `models/layers/lora.py`
has the weights.
"""

from torch import Tensor

from workers.backends.base import Backend, Executor
from workers.core.scheduler.batch import Batch
from workers.models.layers.lora import LoraWeights


class AdapterRunner:
    """Brings one rank's slots to what each batch says that they hold.

    A copy is queued on the device like a kernel, behind the steps in flight, and nothing waits.
    """

    def __init__(self, weights: LoraWeights, backend: Backend) -> None:
        self._kernel, self._slots = weights.kernel, weights.slot_tensors
        self._on_host = weights.host_tensors
        self.digests, self.slots = tuple(self._on_host), len(self._slots)
        self.slot_bytes = sum(tensor.nbytes for tensor in self._slots[0])
        self._loaded = ("",) * self.slots
        self._load(self.digests[: self.slots])
        if len(self.digests) == self.slots:  # none will ever be swapped
            self._on_host.clear()
        for digest, tensors in self._on_host.items():
            self._on_host[digest] = _pinned(tensors, backend)

    def executor(self, execute: Executor) -> Executor:
        def execute_adapted(batch: Batch, tokens: Tensor) -> Tensor:
            row_slots = None
            if batch.adapters:
                self._load(batch.adapters.loaded)
                row_slots = batch.adapters.slots.repeat(batch.ends - batch.starts)
            self._kernel.plan(row_slots)
            return execute(batch, tokens)

        return execute_adapted

    def _load(self, wanted: tuple[str, ...]) -> None:
        for slot, held, digest in zip(self._slots, self._loaded, wanted, strict=True):
            if held != digest:
                for destination, source in zip(slot, self._on_host[digest], strict=True):
                    destination.copy_(source, non_blocking=True)
        self._loaded = wanted


def _pinned(tensors: list[Tensor], backend: Backend) -> list[Tensor]:
    """Copies in one piece of the memory from which the device can fetch without a wait."""
    if not tensors:
        return []
    sizes = [tensor.numel() for tensor in tensors]
    memory = backend.host_tensor(sum(sizes) * backend.dtype.itemsize).view(backend.dtype)
    pieces = memory.split_with_sizes(sizes)
    return [piece.view_as(own).copy_(own) for piece, own in zip(pieces, tensors, strict=True)]
