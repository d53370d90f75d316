"""The interface of a back end. Its own methods are plain PyTorch, and the reference for others."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from kvtransfer.layout import PoolId
from workers.backends.attention import Attention, AttentionShape, ForwardBatch, KVStore
from workers.backends.lora import LoraKernel, TorchLora
from workers.backends.products import Products
from workers.backends.row_graphs import RowGraphs
from workers.backends.sampling import FusedSample
from workers.backends.states import StateSlots
from workers.backends.torch.attention import TorchAttention
from workers.backends.torch.delta_rule import DeltaInputs, delta_rule
from workers.core.cache.table_storage import BlockCopies
from workers.core.scheduler.batch import Batch

# A model's forward pass: from inputs to hidden states.
Forward = Callable[[Tensor, ForwardBatch], Tensor]
# The same from a batch and its inputs. Only this executor's next call may overwrite the result.
Executor = Callable[[Batch, Tensor], Tensor]

MOST_PADDED_ROWS = 512  # no graph is larger


class Backend(Products, ABC):
    """The kernels of one device and dtype, and the copies to and from that device."""

    steps_in_flight: int
    # Defaults, until `select_backend` puts the settings in their place.
    batch_tokens: int
    max_num_seqs = 256
    # About as many tokens as a step can take before arithmetic is what limits it.
    memory_bound_tokens: int

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.layers_run = 0

    @property
    @abstractmethod
    def kernels(self) -> str:
        """A description of the kernels in use, for the operator."""

    @property
    def progress(self) -> int:
        """A counter that rises during a step. Any thread may read it."""
        return self.layers_run

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array)

    def download(self, tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
        """Start copying to the host. Calling the result waits for all work launched before this."""
        return lambda: tensors

    def host_tensor(self, *shape: int) -> Tensor:
        """Allocate bytes for the host tier, and fill them so that a lack of memory shows now."""
        array = torch.zeros(shape, dtype=torch.uint8).numpy()
        self.lock_pages(array)
        return torch.from_numpy(array)

    def lock_pages(self, array: NDArray[np.uint8]) -> None:
        """Make copies between the device and this memory quick, for as long as the array lives."""

    def copy_blocks(self, pools: Mapping[PoolId, Tensor], copies: BlockCopies) -> None:
        """Copy within each pool. No block is both a source and a destination."""
        for id, pairs in copies.items():
            for source, destination in pairs.T.tolist():
                pools[id][destination] = pools[id][source]

    def copy_in_background(self, destinations: list[Tensor], sources: list[Tensor]) -> None:
        """Copy beside the steps, from another thread, and return once that is done."""
        for destination, source in zip(destinations, sources, strict=True):
            # NumPy, since PyTorch would start a second team of OpenMP threads here.
            np.copyto(destination.view(torch.uint8).numpy(), source.view(torch.uint8).numpy())

    def zeros(self, rows: int, width: int) -> Tensor:
        return torch.zeros(rows, width, dtype=self.dtype, device=self.device)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, plus_one: bool = False) -> Tensor:
        """With `plus_one`, the gain is one more than `weight`. `x` may be overwritten."""
        return _rms_norm(x, weight, eps, plus_one)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, plus_one: bool = False
    ) -> Tensor:
        """Add `x` to `residual` in place, and return the sum normalized. `x` may be overwritten."""
        return _rms_norm(residual.add_(x), weight, eps, plus_one)

    def norm_heads(
        self,
        qkv: Tensor,
        shape: AttentionShape,
        heads: range,
        weight: Tensor,
        eps: float,
        plus_one: bool,
    ) -> None:
        """Normalize these heads of each row in place."""
        part = qkv.view(len(qkv), -1, shape.head_dim)[:, heads.start : heads.stop]
        part.copy_(_rms_norm(part, weight, eps, plus_one))

    def argmax(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)

    def fused_sample(self) -> FusedSample | None:
        """A kernel that does the sampler's work in a few passes, if this back end has one."""
        return None

    def rope(
        self, table: Tensor, positions: Tensor, shape: AttentionShape
    ) -> Callable[[Tensor], None]:
        """Return a function that rotates the Q and K parts of a layer's `qkv` in place.

        It rotates as much of each head as `table` is wide, from its start or from its latent's end.
        """
        width = table.size(1)
        part = slice(shape.latent_dim, shape.latent_dim + width)
        cos, sin = table[positions, None].to(self.dtype).chunk(2, dim=-1)
        cos, sin = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)

        def rotate(qkv: Tensor) -> None:
            qk = qkv.view(len(qkv), -1, shape.head_dim)[:, : shape.heads + shape.kv_heads, part]
            swapped = qk.roll(width // 2, dims=-1)
            qk.mul_(cos).addcmul_(swapped, sin)

        return rotate

    def attention(self, shape: AttentionShape, store: KVStore) -> Attention:
        return TorchAttention(shape, store, self.upload)

    def delta_rule(self, slots: StateSlots, inputs: DeltaInputs, lengths: Tensor | None) -> Tensor:
        """This back end's `DeltaRule`."""
        return delta_rule(slots, inputs, lengths)

    @property
    def most_rows(self) -> int:
        """That a forward pass can have, with a graph's padding and in the steps of the warm-up."""
        return max(self.batch_tokens + 1, MOST_PADDED_ROWS)

    def lora(self, slots: int) -> LoraKernel:
        """The kernel for one model's adapters, with this many slots for them."""
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        return TorchLora(slots, self.most_rows, like, self.upload)

    def row_graphs(self, rows: int) -> RowGraphs:
        """For the functions around the forward pass, which usually have up to this many rows."""
        return RowGraphs(self.upload)

    def can_shift(self, shape: AttentionShape, block_size: int, is_fp8: bool) -> bool:
        """Whether an executor can take a batch that has `Shifts`, without a wait for the device."""
        return self.device.type == "cpu"

    def takes_trees(self, shape: AttentionShape) -> bool:
        """Whether a tree of drafts costs about as little as a chain. States would need copies."""
        return not shape.states

    def executor(
        self,
        forward: Forward,
        shape: AttentionShape,
        store: KVStore,
        context: int,
        width: int = 0,
        accepted: Tensor | None = None,
    ) -> Executor:
        """Each input is a token's id or, given a `width`, a vector.

        `accepted` is the tensor that a batch's `Shifts` point into. It needs `can_shift`.
        """
        execute = self._exact_executor(forward, shape, store, context, width)
        if accepted is None:
            return execute
        counts = accepted.numpy()
        return lambda batch, x: execute(batch.shifted(counts) if batch.shifts else batch, x)

    def _exact_executor(
        self, forward: Forward, shape: AttentionShape, store: KVStore, context: int, width: int
    ) -> Executor:
        """An executor for batches that have no `Shifts`."""
        return self.eager_executor(forward, shape, store)

    def eager_executor(self, forward: Forward, shape: AttentionShape, store: KVStore) -> Executor:
        """An executor that neither captures nor records `forward`, and takes no `Shifts`."""
        attention = self.attention(shape, store)
        eager = self._eager(forward, attention, store)

        def execute(batch: Batch, inputs: Tensor) -> Tensor:
            attention.plan(batch)
            return eager(batch, inputs)

        return execute

    def _eager(self, forward: Forward, attention: Attention, store: KVStore) -> Executor:
        """An executor that runs kernel by kernel, on a batch whose attention is planned."""

        def attend(layer: int, qkv: Tensor, sinks: Tensor | None = None) -> Tensor:
            self.layers_run += 1
            return attention.attend(layer, qkv, sinks)

        def execute(batch: Batch, inputs: Tensor) -> Tensor:
            recur = store.states.plan(batch, self.upload) if store.states else None
            return forward(inputs, ForwardBatch(self.upload(batch.positions()), attend, recur))

        return execute


def _rms_norm(x: Tensor, weight: Tensor, eps: float, plus_one: bool) -> Tensor:
    if plus_one:  # in 16 bits, the sum would lose most of a small weight
        return functional.rms_norm(x.float(), weight.shape, weight.float() + 1, eps).to(x.dtype)
    return functional.rms_norm(x, weight.shape, weight, eps)
