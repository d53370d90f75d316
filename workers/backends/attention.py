"""The tensors of a model's pools, and the interface of attention over them."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvtransfer.blocks import blocks_for
from kvtransfer.cache_specs import attention_spec, kv_heads_of_rank
from kvtransfer.layout import PoolId
from workers.backends.fp8 import FP8, LARGEST
from workers.backends.spans import host_ranges, only_decodes
from workers.core.cache.block_table import Pages
from workers.core.scheduler.step import Chunk

# Puts an array on the device without waiting for the device.
Upload = Callable[[NDArray[Any]], Tensor]
# `Attention.attend`, once the step is planned.
Attend = Callable[[int, Tensor], Tensor]


class ForwardBatch(NamedTuple):
    """What a model's layers are told of the step. All its rows are laid end to end.

    A graph may capture it, so per-step values belong here as tensors at fixed addresses.
    """

    positions: Tensor
    attend: Attend


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    windows: tuple[int | None, ...]  # one for each layer
    soft_cap: float | None = None  # scaled scores become `soft_cap * tanh(score / soft_cap)`

    def kv_part(self, rank: int, tp_size: int) -> range:
        return kv_heads_of_rank(self.kv_heads, rank, tp_size)

    def divides(self, tp_size: int) -> bool:
        return not self.heads % tp_size and not (
            self.kv_heads % tp_size and tp_size % self.kv_heads
        )

    def part(self, tp_size: int) -> "AttentionShape":
        """What each of this many ranks has."""
        return replace(self, heads=self.heads // tp_size, kv_heads=len(self.kv_part(0, tp_size)))

    def pools(self, model: str) -> tuple[PoolId, ...]:
        """One pool for each window, with the layers that have it."""
        pools = []
        for window in dict.fromkeys(self.windows):
            layers = tuple(layer for layer, own in enumerate(self.windows) if own == window)
            spec = attention_spec(window, layers, self.kv_heads, self.head_dim)
            pools.append(PoolId(model, spec))
        return tuple(pools)


class LayerKV(NamedTuple):
    pool: PoolId
    depth: int  # its index among the layers of its pool
    by_slot: Tensor  # a view, as [block, token, 2, kv_head, dim]


class KVStore:
    """Each pool is `[block, kv_head, layer, 2, token, dim]`, with a last block for padding."""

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
        }
        self.layers = {
            layer: LayerKV(pool, index, self.pools[pool][:, :, index].permute(0, 3, 2, 1, 4))
            for pool in pools
            for index, layer in enumerate(pool.spec.layers)
        }

    def scratch_chunk(self, tokens: int) -> Chunk:
        """A chunk that touches no block of any sequence, for padding and warming up."""
        count = blocks_for(tokens, self.block_size)
        pages = {pool: Pages(0, array("i", [len(t) - 1] * count)) for pool, t in self.pools.items()}
        return Chunk(0, tokens, [0] * tokens, pages)

    def slots(self, chunks: list[Chunk], pool: PoolId) -> NDArray[np.int64]:
        """Two rows: the block of each token, and its offset there."""
        size, blocks, bounds = self.block_size, array("i"), []
        if only_decodes(chunks):
            last_blocks = [chunk.pages[pool].blocks[-1] for chunk in chunks]
            return np.array([last_blocks, [chunk.start % size for chunk in chunks]], np.int64)
        for chunk in chunks:
            first, own = chunk.pages[pool]
            shift = (len(blocks) - first) * size  # as if all the pages were one sequence's
            bounds.append((chunk.start + shift, chunk.end + shift))
            blocks += own
        indices, offsets = np.divmod(host_ranges(bounds), size)
        return np.array([np.asarray(blocks)[indices], offsets], np.int64)


class Attention(ABC):
    def __init__(self, shape: AttentionShape, store: KVStore, upload: Upload) -> None:
        self._shape = shape
        self._store = store
        self._upload = upload
        self._slots: dict[PoolId, tuple[Tensor, ...]] = {}

    @abstractmethod
    def plan(self, chunks: list[Chunk]) -> None:
        """Prepare for a forward pass over these chunks, laid end to end. It sets `_slots`."""

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        """Store the new K and V, and attend. Each row holds a token's Q, K and V side by side."""
        shape, kv = self._shape, self._store.layers[layer]
        q, new = qkv.split_with_sizes(
            [(h * shape.head_dim) for h in (shape.heads, 2 * shape.kv_heads)], 1
        )
        if self._store.is_fp8:  # it has no infinity, so a cast may turn what is too large to NaN
            new = new.clamp(-LARGEST, LARGEST).to(FP8)
        kv.by_slot.index_put_(self._slots[kv.pool], new.view(-1, 2, shape.kv_heads, shape.head_dim))
        return self._attend(kv, q.view(-1, shape.heads, shape.head_dim))

    @abstractmethod
    def _attend(self, kv: LayerKV, q: Tensor) -> Tensor:
        """From `[token, head, dim]` to `[token, head * dim]`."""
