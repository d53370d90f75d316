"""Paged attention by FlashInfer's FA2 kernels, with one wrapper for each pool."""

from abc import abstractmethod
from array import array
from typing import Any

import flashinfer
import numpy as np
import torch
from torch import Tensor

from kvtransfer.layout import PoolId
from workers.backends.attention import Attention, AttentionShape, KVStore, LayerKV, Upload
from workers.cache.geometry import blocks_for
from workers.scheduling.step import Chunk


class _FlashInferAttention(Attention):
    def __init__(self, shape: AttentionShape, store: KVStore, upload: Upload) -> None:
        super().__init__(shape, store, upload)
        self._wrappers: dict[PoolId, Any] = {}
        self._planned = torch.cuda.Event()
        self._keys_and_values = {
            (kv.pool, kv.depth): store.pools[kv.pool][:, :, kv.depth].unbind(2)
            for kv in store.layers.values()
        }

    def plan(self, chunks: list[Chunk]) -> None:
        # A wrapper plans in one pinned buffer, from which its last plan may still be copying.
        self._planned.synchronize()
        shape, size = self._shape, self._store.block_size
        last_page_lengths = _host_ints([(chunk.end - 1) % size + 1 for chunk in chunks])
        for pool, tensor in self._store.pools.items():
            blocks, offsets = array("i"), [0]
            for chunk in chunks:
                blocks += chunk.pages[pool].blocks
                offsets.append(len(blocks))
            pages = _host_ints(offsets), self._upload(np.asarray(blocks)), last_page_lengths
            self._plan_pool(
                pool,
                chunks,
                *pages,
                shape.heads,
                shape.kv_heads,
                shape.head_dim,
                size,
                sm_scale=shape.scale,
                window_left=-1 if pool.window is None else pool.window - 1,
                q_data_type=tensor.dtype,
                kv_data_type=tensor.dtype,
            )
        self._planned.record()

    @abstractmethod
    def _plan_pool(self, pool: PoolId, chunks: list[Chunk], *args: Any, **options: Any) -> None: ...

    def _attend(self, kv: LayerKV, q: Tensor) -> Tensor:
        out: Tensor = self._wrappers[kv.pool].run(q, self._keys_and_values[kv.pool, kv.depth])
        return out.flatten(1)


class PrefillAttention(_FlashInferAttention):
    """For any mix of chunks."""

    def __init__(
        self, shape: AttentionShape, store: KVStore, upload: Upload, workspace: Tensor
    ) -> None:
        super().__init__(shape, store, upload)
        for pool in store.pools:
            # Left to choose, it would compile another kernel in the middle of serving.
            self._wrappers[pool] = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
                workspace, "HND", backend="fa2"
            )

    def _plan_pool(self, pool: PoolId, chunks: list[Chunk], *args: Any, **options: Any) -> None:
        self._slots[pool] = self._upload(self._store.slots(chunks, pool)).unbind()
        queries = _host_ints(np.cumsum([0] + [chunk.end - chunk.start for chunk in chunks]))
        self._wrappers[pool].plan(queries, *args, causal=True, **options)


class DecodeAttention(_FlashInferAttention):
    """For exactly `rows` chunks of one token. No buffer ever moves, so it can be captured."""

    def __init__(
        self,
        shape: AttentionShape,
        store: KVStore,
        upload: Upload,
        workspace: Tensor,
        rows: int,
        context: int,
    ) -> None:
        super().__init__(shape, store, upload)
        self._slot_buffers = {}
        for pool in store.pools:
            self._slot_buffers[pool] = workspace.new_zeros((2, rows), dtype=torch.int64)
            self._slots[pool] = self._slot_buffers[pool].unbind()
            # Sequences share blocks, so the size of the pool is no bound on these.
            pages = rows * blocks_for(context, store.block_size)
            self._wrappers[pool] = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                workspace,
                "HND",
                use_cuda_graph=True,
                use_tensor_cores=True,
                paged_kv_indptr_buffer=workspace.new_zeros(rows + 1, dtype=torch.int32),
                paged_kv_indices_buffer=workspace.new_zeros(pages, dtype=torch.int32),
                paged_kv_last_page_len_buffer=workspace.new_zeros(rows, dtype=torch.int32),
                backend="fa2",
            )

    def _plan_pool(self, pool: PoolId, chunks: list[Chunk], *args: Any, **options: Any) -> None:
        self._slot_buffers[pool].copy_(self._upload(self._store.slots(chunks, pool)))
        self._wrappers[pool].plan(*args, **options)


def _host_ints(values: Any) -> Tensor:
    """FlashInfer reads any other integer type as int32, without a word."""
    return torch.tensor(values, dtype=torch.int32)
