"""Attention that reads each page where it lies."""

from array import array

import numpy as np
import torch
from torch import Tensor

from kvtransfer.layout import PoolId
from workers.backends.attention import AttentionShape, KVStore
from workers.backends.cpu.native.launcher import Launcher
from workers.backends.cpu.native.library import Library
from workers.backends.spans import Span
from workers.backends.torch.attention import TorchAttention
from workers.backends.tree_masks import branches, split_tree
from workers.core.scheduler.step import Chunk

MAX_NATIVE_TOKENS = 16  # in a chunk, without tiles; at about twice this, PyTorch is as fast
TILED_TOKENS = 32  # that one thread attends to at a time, on its stack
_CHUNK_FIELDS, _PLAN_FIELDS = 6, 5  # as in `kernels.h`


class NativeAttention(TorchAttention):
    def __init__(
        self, shape: AttentionShape, store: KVStore, launcher: Launcher, library: Library
    ) -> None:
        super().__init__(shape, store, torch.from_numpy)
        self._launcher, self._library = launcher, library
        self._is_tiled = library.has("attend_tiled")
        # Each stays at one address, where a recorded call finds it.
        self._plans = {pool: np.zeros(_PLAN_FIELDS, np.int64) for pool in store.pools}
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
        """For the step that is planned."""
        return any(self._batches.values())

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        out, kv = self.attend_natively(layer, qkv), self._store.layers[layer]
        if self._batches[kv.pool]:
            heads = qkv.view(len(qkv), -1, self._shape.head_dim)
            self._attend_batches(kv, heads[:, : self._shape.heads], out)
        return out

    def attend_natively(self, layer: int, qkv: Tensor) -> Tensor:
        """It stores all keys and values, but leaves out the rows that are for PyTorch."""
        shape = self._shape
        out = self._launcher.empty(len(qkv), shape.heads * shape.head_dim)
        settings = shape.windows[layer] or 0, float(shape.scale)
        call, place = self._library.call, self._places[layer]
        calls = call("store", qkv, *place) + call("attend", qkv, out, *place, *settings)
        self._launcher.launch(calls, len(qkv))
        return out

    def _clear_new_tails(self, chunks: list[Chunk], pool: PoolId) -> None:
        if not self._is_tiled:  # only PyTorch reads them
            super()._clear_new_tails(chunks, pool)

    def _plan_pool(self, pool: PoolId, spans: list[Span]) -> None:
        size, short, longer = self._store.block_size, list[Span](), []
        for span in spans:
            if not self._is_tiled and span.tokens > MAX_NATIVE_TOKENS:
                longer.append(span)
            else:
                is_tree = branches(span.chunk)
                short += split_tree(span, pool, size, TILED_TOKENS) if is_tree else [span]
        chunks, pages = array("q"), array("i")
        for row, chunk, sees in short:
            first, blocks = chunk.pages[pool]
            mask = (0, 0) if sees is None else (sees.shape[1], sees.ctypes.data)
            start, end = chunk.start - first * size, chunk.end - first * size
            step = TILED_TOKENS if sees is None else end - start
            for at in range(start, end, step):
                chunks.extend((row + at - start, len(pages), at, min(at + step, end), *mask))
            pages += blocks
        self._kept[pool] = short, chunks, pages
        self._plans[pool][:] = (
            *(slots.data_ptr() for slots in self._slots[pool]),
            chunks.buffer_info()[0],
            len(chunks) // _CHUNK_FIELDS,
            pages.buffer_info()[0],
        )
        super()._plan_pool(pool, longer)
