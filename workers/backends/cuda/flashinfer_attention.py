"""Paged attention by FlashInfer's FA2 kernels, with wrappers for each pool."""

from abc import abstractmethod
from array import array
from functools import partial
from typing import Any

import flashinfer
import numpy as np
import torch
from torch import Tensor

from kvtransfer.blocks import blocks_for
from kvtransfer.layout import PoolId
from workers.backends.attention import Attention, AttentionShape, KVStore, LayerKV, Upload
from workers.backends.cuda.flashinfer_masks import ends_in_items, item_options, packed_masks
from workers.backends.cuda.pinned_buffers import PinnedBuffers
from workers.backends.spans import Span, host_ranges, spans_of
from workers.backends.tree_masks import branches, split_tree
from workers.core.scheduler.step import Chunk


class _FlashInferAttention(Attention):
    def __init__(self, shape: AttentionShape, store: KVStore, upload: Upload) -> None:
        super().__init__(shape, store, upload)
        self._wrappers: dict[PoolId, Any] = {}
        self._keys_and_values = {
            (kv.pool, kv.depth): store.pools[kv.pool][:, :, kv.depth].unbind(2)
            for kv in store.layers.values()
        }

    def plan(self, chunks: list[Chunk]) -> None:
        for pool in self._store.pools:
            self._plan_pool(pool, chunks)

    @abstractmethod
    def _plan_pool(self, pool: PoolId, chunks: list[Chunk]) -> None: ...

    def _plan_wrapper(
        self, wrapper: Any, pool: PoolId, chunks: list[Chunk], *queries: Tensor, **options: Any
    ) -> None:
        shape, size = self._shape, self._store.block_size
        blocks, offsets = array("i"), [0]
        for chunk in chunks:
            blocks += chunk.pages[pool].blocks
            offsets.append(len(blocks))
        options.setdefault("window_left", -1 if pool.spec.window is None else pool.spec.window - 1)
        wrapper.plan(
            *queries,
            _host_ints(offsets),
            self._upload(np.asarray(blocks)),
            _host_ints([(chunk.end - 1) % size + 1 for chunk in chunks]),
            shape.heads,
            shape.kv_heads,
            shape.head_dim,
            size,
            sm_scale=shape.scale,
            logits_soft_cap=shape.soft_cap,
            q_data_type=self._store.compute_dtype,
            kv_data_type=self._store.pools[pool].dtype,
            **options,
        )

    def _attend(self, kv: LayerKV, q: Tensor) -> Tensor:
        return self._run(self._wrappers[kv.pool], kv, q)

    def _run(self, wrapper: Any, kv: LayerKV, q: Tensor) -> Tensor:
        out: Tensor = wrapper.run(q, self._keys_and_values[kv.pool, kv.depth])
        return out.flatten(1)


class PrefillAttention(_FlashInferAttention):
    """For any mix of chunks. Those that need a mask have a call of their own, to spare the rest.

    Its wrappers plan in two pinned buffers by turns: one for each step in flight.
    """

    def __init__(
        self, shape: AttentionShape, store: KVStore, upload: Upload, workspace: Tensor
    ) -> None:
        super().__init__(shape, store, upload)
        # Left to choose, it would compile another kernel in the middle of serving.
        new = partial(flashinfer.BatchPrefillWithPagedKVCacheWrapper, backend="fa2")
        self._wrappers = {pool: new(workspace, "HND") for pool in store.pools}
        self._masking_wrappers = {pool: new(workspace, "HND") for pool in store.pools}
        # Each wrapper and its rows. Empty when the usual wrapper takes them all.
        self._calls: dict[PoolId, list[tuple[Any, Tensor]]] = {}

    def _plan_pool(self, pool: PoolId, chunks: list[Chunk]) -> None:
        self._slots[pool] = self._upload(self._store.slots(chunks, pool)).unbind()
        self._calls[pool] = []
        if not any(_needs_mask(chunk, pool) for chunk in chunks if chunk.tree):
            self._plan_causal(pool, chunks)
            return
        spans: list[Span] = []
        for span in spans_of(chunks):
            needs_mask = _needs_mask(span.chunk, pool)
            spans += split_tree(span, pool, self._store.block_size) if needs_mask else [span]
        if causal := [span for span in spans if span.sees is None]:
            self._plan_causal(pool, [span.chunk for span in causal])
            self._calls[pool].append((self._wrappers[pool], self._rows(causal)))
        masked = [span for span in spans if span.sees is not None]
        self._plan_masked(pool, masked)
        self._calls[pool].append((self._masking_wrappers[pool], self._rows(masked)))

    def _plan_causal(self, pool: PoolId, chunks: list[Chunk]) -> None:
        wrapper, has_items = self._wrappers[pool], any(map(branches, chunks))
        items = item_options(chunks, self._upload) if has_items else {}
        self._plan_wrapper(wrapper, pool, chunks, _query_starts(chunks), causal=True, **items)

    def _plan_masked(self, pool: PoolId, spans: list[Span]) -> None:
        wrapper, chunks = self._masking_wrappers[pool], [span.chunk for span in spans]
        bits, first_bytes = packed_masks(spans)
        mask = {"packed_custom_mask": self._upload(bits), "window_left": -1}
        self._plan_wrapper(wrapper, pool, chunks, _query_starts(chunks), **mask)
        # Given a packed mask, `plan` counts these offsets in bits. The kernel takes them as bytes.
        wrapper._mask_indptr_buf = self._upload(first_bytes)

    def _rows(self, spans: list[Span]) -> Tensor:
        return self._upload(host_ranges([(span.row, span.row + span.tokens) for span in spans]))

    def _attend(self, kv: LayerKV, q: Tensor) -> Tensor:
        if not self._calls[kv.pool]:
            return super()._attend(kv, q)
        out = q.new_empty(len(q), self._shape.heads * self._shape.head_dim)
        for wrapper, rows in self._calls[kv.pool]:
            out[rows] = self._run(wrapper, kv, q[rows])
        return out


class DecodeAttention(_FlashInferAttention):
    """For exactly `rows` chunks of one token. No buffer ever moves, so it can be captured."""

    def __init__(
        self,
        shape: AttentionShape,
        store: KVStore,
        upload: Upload,
        workspace: Tensor,
        plan_buffers: PinnedBuffers,
        rows: int,
        context: int,
    ) -> None:
        super().__init__(shape, store, upload)
        self._plan_buffers = plan_buffers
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

    def _plan_pool(self, pool: PoolId, chunks: list[Chunk]) -> None:
        self._slot_buffers[pool].copy_(self._upload(self._store.slots(chunks, pool)))
        wrapper = self._wrappers[pool]
        # It would plan in the one pinned buffer that its last plan may still be copying from.
        # Two would not do either, since a drafter plans once for each draft of a step.
        with self._plan_buffers.borrow(wrapper._int_workspace_buffer.nbytes) as buffer:
            wrapper._pin_memory_int_workspace_buffer = buffer
            self._plan_wrapper(wrapper, pool, chunks)


def _needs_mask(chunk: Chunk, pool: PoolId) -> bool:
    """The multi-item mode would measure a window in slots, not in positions."""
    return branches(chunk) and not (pool.spec.window is None and ends_in_items(chunk))


def _query_starts(chunks: list[Chunk]) -> Tensor:
    return _host_ints(np.cumsum([0] + [chunk.end - chunk.start for chunk in chunks]))


def _host_ints(values: Any) -> Tensor:
    """FlashInfer reads any other integer type as int32, without a word."""
    return torch.tensor(values, dtype=torch.int32)
