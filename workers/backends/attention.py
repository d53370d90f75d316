"""The tensors of a model's pools, and the interface of attention over them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvtransfer.blocks import blocks_for
from kvtransfer.cache_specs import (
    LatentAttentionSpec,
    RecurrentStateSpec,
    attention_spec,
    kv_heads_of_rank,
)
from kvtransfer.layout import PoolId
from workers.backends.fp8 import FP8, LARGEST
from workers.backends.states import Recur, StateStore
from workers.core.arrays import Ints
from workers.core.scheduler.batch import Batch, PageTable

# Puts an array on the device without waiting for the device.
Upload = Callable[[NDArray[Any]], Tensor]


class Attend(Protocol):
    """`Attention.attend`, once the step is planned."""

    def __call__(self, layer: int, qkv: Tensor, sinks: Tensor | None = None, /) -> Tensor: ...


class ForwardBatch(NamedTuple):
    """What a model's layers are told of the step. All its rows are laid end to end.

    A graph may capture it, so per-step values belong here as tensors at fixed addresses.
    """

    positions: Tensor
    attend: Attend
    recur: Recur | None = None  # if the model has recurrent layers


@dataclass(frozen=True)
class AttentionShape:
    """The heads and windows of a model's attention layers."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    windows: tuple[int | None, ...]  # one for each layer
    soft_cap: float | None = None  # scaled scores become `soft_cap * tanh(score / soft_cap)`
    # Latent attention has one KV head and no windows. Its key is a latent of this size and then the
    # part that RoPE rotates. That latent is also the value, so neither rows nor pools have a V.
    latent_dim: int = 0
    # The layers that have a recurrent state in place of attention, for all ranks together.
    states: RecurrentStateSpec | None = None

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def kv_vectors(self) -> int:
        """How many vectors a token caches for each KV head."""
        return 1 if self.latent_dim else 2

    def kv_part(self, rank: int, tp_size: int) -> range:
        return kv_heads_of_rank(self.kv_heads, rank, tp_size)

    def divides(self, tp_size: int) -> bool:
        if self.states and self.states.heads % tp_size:
            return False
        return not self.heads % tp_size and not (
            self.kv_heads % tp_size and tp_size % self.kv_heads
        )

    def part(self, tp_size: int) -> "AttentionShape":
        """The shape on each of this many ranks."""
        return replace(self, heads=self.heads // tp_size, kv_heads=len(self.kv_part(0, tp_size)))

    def pools(self, model: str) -> tuple[PoolId, ...]:
        """One pool for each window, with the layers that have it, and one for any states."""
        if self.latent_dim:
            layers = tuple(range(len(self.windows)))
            return (PoolId(model, LatentAttentionSpec(layers, 1, self.head_dim)),)
        recurrent, pools = self.states.layers if self.states else (), []
        windows = {layer: own for layer, own in enumerate(self.windows) if layer not in recurrent}
        for window in dict.fromkeys(windows.values()):
            layers = tuple(layer for layer, own in windows.items() if own == window)
            spec = attention_spec(window, layers, self.kv_heads, self.head_dim)
            pools.append(PoolId(model, spec))
        if self.states:
            pools.append(PoolId(model, self.states))
        return tuple(pools)


class LayerKV(NamedTuple):
    """Where one layer's keys and values are."""

    pool: PoolId
    depth: int  # its index among the layers of its pool
    by_slot: Tensor  # a view, as [block, token, K or V, kv_head, dim]


class KVStore:
    """A tensor of blocks for each of a model's pools, with one more block for scratch.

    `pools` has those that attention reads, and `tensors` also that of any recurrent `states`.
    """

    def __init__(
        self,
        pools: tuple[PoolId, ...],
        blocks: dict[PoolId, int],
        block_size: int,
        like: Tensor,
        is_fp8: bool = False,
        tp_size: int = 1,
    ) -> None:
        self.block_size, self.is_fp8 = block_size, is_fp8
        self.compute_dtype = like.dtype
        like = like.to(FP8) if is_fp8 else like
        self.pools = {
            pool: like.new_empty(blocks[pool] + 1, *pool.spec.block_shape(block_size, tp_size))
            for pool in pools
            if not pool.spec.holds_states
        }
        self.tensors = dict(self.pools)
        self.states: StateStore | None = None
        for pool in pools:
            if pool.spec.holds_states:
                self.states = StateStore(pool, blocks[pool], like.device, tp_size)
                self.tensors[pool] = self.states.tensor
        self.layers = {
            layer: LayerKV(pool, index, self.pools[pool][:, :, index].permute(0, 3, 2, 1, 4))
            for pool in self.pools
            for index, layer in enumerate(pool.spec.layers)
        }

    def scratch_block(self, pool: PoolId) -> int:
        return len(self.pools[pool]) - 1

    def scratch_batch(self, starts: Ints, ends: Ints) -> Batch:
        """Chunks that touch no block of any sequence, for warming up and capturing graphs."""
        blocks, offsets = blocks_for(int(ends.max()), self.block_size), np.zeros_like(ends)
        pages = {
            pool: PageTable(np.full(blocks, self.scratch_block(pool), np.int32), offsets)
            for pool in self.pools
        }
        states = self.states.scratch_blocks(len(ends)) if self.states else None
        return Batch(self.block_size, starts, ends, pages, states=states)


class Attention(ABC):
    """Paged attention over a `KVStore`. It is planned once for a batch, and run for each layer."""

    def __init__(self, shape: AttentionShape, store: KVStore, upload: Upload) -> None:
        self._shape = shape
        self._store = store
        self._upload = upload
        self._slots: dict[PoolId, tuple[Tensor, ...]] = {}

    @abstractmethod
    def plan(self, batch: Batch) -> None:
        """Prepare for a forward pass over this batch. It must set `_slots`."""

    def attend(self, layer: int, qkv: Tensor, sinks: Tensor | None = None) -> Tensor:
        """Store the new K and V, and attend. Each row holds a token's Q, K and V side by side.

        `sinks` has a float32 logit for each head, which joins its softmax but has no value.
        """
        shape, kv = self._shape, self._store.layers[layer]
        q, new = qkv.split_with_sizes(
            [(h * shape.head_dim) for h in (shape.heads, shape.kv_vectors * shape.kv_heads)], 1
        )
        if self._store.is_fp8:  # it has no infinity, so a cast may turn what is too large to NaN
            new = new.clamp(-LARGEST, LARGEST).to(FP8)
        new = new.view(-1, shape.kv_vectors, shape.kv_heads, shape.head_dim)
        kv.by_slot.index_put_(self._slots[kv.pool], new)
        return self._attend(kv, q.view(-1, shape.heads, shape.head_dim), sinks)

    @abstractmethod
    def _attend(self, kv: LayerKV, q: Tensor, sinks: Tensor | None) -> Tensor:
        """From `[token, head, dim]` to `[token, head * value_dim]`."""
