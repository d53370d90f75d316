"""Attention that reads each page where it lies."""

import ctypes
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvtransfer.layout import PoolId
from workers.backends.attention import AttentionShape, KVStore
from workers.backends.cpu.native.launcher import Launcher
from workers.backends.cpu.native.library import Library
from workers.backends.spans import Span, spans_of
from workers.backends.torch.attention import TorchAttention
from workers.backends.tree_masks import split_tree
from workers.core.arrays import Ints, concatenated_ranges
from workers.core.scheduler.batch import Batch

MAX_NATIVE_TOKENS = 16  # in a chunk, without tiles; at about twice this, PyTorch is as fast
TILED_TOKENS = 32  # that one thread attends to at a time, on its stack
_CHUNK_FIELDS, _PLAN_FIELDS = 6, 5  # as in `kernels.h`
_ROW, _PAGES, _START, _END = range(4)  # the first fields of a chunk


class NativeAttention(TorchAttention):
    """Attention in C. Without matrix tiles, it leaves long chunks to PyTorch."""

    def __init__(
        self, shape: AttentionShape, store: KVStore, launcher: Launcher, library: Library
    ) -> None:
        super().__init__(shape, store, torch.from_numpy)
        self._launcher, self._library = launcher, library
        self._is_tiled = library.has("attend_tiled")
        # Each stays at one address, where a recorded call finds it.
        self._plans = {pool: np.zeros(_PLAN_FIELDS, np.int64) for pool in store.pools}
        # Reused, so that a step does not clear the fields of masks, which stay zero here.
        self._chunks = {pool: np.zeros((0, _CHUNK_FIELDS), np.int64) for pool in store.pools}
        self._kept: dict[PoolId, object] = {}  # what each plan points to
        self._places = {
            layer: (
                kv.by_slot.data_ptr(),
                store.pools[kv.pool].shape[2],
                self._plans[kv.pool].ctypes.data,
            )
            for layer, kv in store.layers.items()
        }

    @property
    def needs_pytorch(self) -> bool:
        """Whether the planned step has rows that are left to PyTorch."""
        return any(self._groups.values())

    def attend(self, layer: int, qkv: Tensor, sinks: Tensor | None = None) -> Tensor:
        out, kv = self.attend_natively(layer, qkv, sinks), self._store.layers[layer]
        if self._groups[kv.pool]:
            heads = qkv.view(len(qkv), -1, self._shape.head_dim)
            self._attend_groups(kv, heads[:, : self._shape.heads], sinks, out)
        return out

    def attend_natively(self, layer: int, qkv: Tensor, sinks: Tensor | None = None) -> Tensor:
        """Store all keys and values, and attend for all but the rows that are for PyTorch."""
        shape = self._shape
        out = self._launcher.empty(len(qkv), shape.heads * shape.head_dim)
        settings = shape.windows[layer] or 0, float(shape.scale), 0 if sinks is None else sinks
        call, place = self._library.call, self._places[layer]
        calls = call("store", qkv, *place) + call("attend", qkv, out, *place, *settings)
        self._launcher.launch(calls, len(qkv))
        return out

    def plan(self, batch: Batch) -> None:
        for pool in self._store.pools:
            self._plan_pool(pool, batch)

    def _plan_pool(self, pool: PoolId, batch: Batch) -> None:
        size, (block_ids, offsets) = batch.block_size, batch.pages[pool]
        if len(batch) > len(self._chunks[pool]):
            self._chunks[pool] = np.zeros((2 * len(batch), _CHUNK_FIELDS), np.int64)
        chunks = self._chunks[pool][: len(batch)]
        chunks[:, _ROW], chunks[:, _PAGES] = batch.row_starts[:-1], offsets
        chunks[:, _START], chunks[:, _END] = batch.starts, batch.ends
        if not pool.spec.needs_whole_prefix:  # the kernel counts from the first block that it reads
            firsts = pool.spec.first_needed_blocks(batch.starts, size)
            chunks[:, _PAGES] += firsts
            chunks[:, _START : _END + 1] -= firsts[:, None] * size
        masked, self._groups[pool] = list[Span](), []
        if not batch.only_decodes:
            is_long = (batch.ends - batch.starts > MAX_NATIVE_TOKENS) & (not self._is_tiled)
            if longer := is_long.nonzero()[0].tolist():
                self._leave_to_pytorch(pool, spans_of(batch, pool, longer))
            trees = [chunk for chunk in batch.trees if not is_long[chunk]]
            for span in spans_of(batch, pool, trees) if trees else ():
                masked += split_tree(span, pool, size, TILED_TOKENS) if span.tree else [span]
            chunks = np.delete(chunks, trees + longer, axis=0)
            chunks = _in_tiles(np.concatenate([chunks, _describe(masked, block_ids, size)]))
        slots = batch.slot_mapping(pool)
        self._kept[pool] = slots, chunks, block_ids, masked
        blocks = _address(slots)
        addresses = (
            blocks,
            blocks + slots.strides[0],
            _address(chunks),
            len(chunks),
            block_ids.ctypes.data,
        )
        self._plans[pool][:] = addresses


def _address(array: NDArray[Any]) -> int:
    """As `array.ctypes.data`, which takes ten times as long, for an array that is writable."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data)) if array.size else 0


def _describe(spans: list[Span], block_ids: NDArray[np.int32], block_size: int) -> Ints:
    """The kernel's chunks for these spans. It finds their blocks relative to `block_ids`."""
    chunks = np.zeros((len(spans), _CHUNK_FIELDS), np.int64)
    for chunk, span in zip(chunks, spans, strict=True):
        pages = (span.blocks.ctypes.data - block_ids.ctypes.data) // block_ids.itemsize
        first = span.first_block * block_size
        mask = (0, 0) if span.mask is None else (span.mask.shape[1], _address(span.mask))
        chunk[:] = span.row, pages, span.start - first, span.end - first, *mask
    return chunks


def _in_tiles(chunks: Ints) -> Ints:
    """Split each chunk into pieces of `TILED_TOKENS`. Those with a mask are no longer than that."""
    counts = (chunks[:, _END] - chunks[:, _START] + TILED_TOKENS - 1) // TILED_TOKENS
    shifts = concatenated_ranges(np.zeros_like(counts), counts) * TILED_TOKENS
    tiles = chunks.repeat(counts, axis=0)
    tiles[:, _ROW] += shifts
    tiles[:, _START] += shifts
    tiles[:, _END] = np.minimum(tiles[:, _END], tiles[:, _START] + TILED_TOKENS)
    return tiles
