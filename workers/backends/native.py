"""The CPU back end with `kernels.c` in place of PyTorch's small operations."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from array import array
from collections.abc import Callable
from ctypes import c_double, c_int64, c_void_p
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kvtransfer.layout import PoolId
from workers.backends.attention import Attention, AttentionShape, KVStore, Upload
from workers.backends.base import Linear
from workers.backends.cpu import CpuBackend
from workers.backends.huge_pages import prefer_huge_pages
from workers.backends.spans import Span
from workers.backends.tiled_linear import TiledLinear, TileMemory
from workers.backends.torch_attention import TorchAttention
from workers.backends.tree_masks import branches, split_tree

NATIVE_DTYPES = torch.float32, torch.bfloat16
MAX_NATIVE_TOKENS = 16  # in a chunk; at about twice this, PyTorch is as fast
TILED_TOKENS = 64  # that one thread attends to at a time

_FLAGS = "-O3 -march=native -fopenmp -fno-math-errno -fno-trapping-math -shared -fPIC"
_CHUNK_FIELDS = 6
_POINTER, _INT = c_void_p, c_int64
_SIGNATURES = {
    "add_rms_norm": [_POINTER, _POINTER, _POINTER, _INT, _INT, c_double],
    "silu_and_mul": [_POINTER, _POINTER, _INT, _INT],
    "linear": [_POINTER, _POINTER, _POINTER, _INT],
    "rope": [_POINTER, _POINTER, _POINTER, _INT],
    "store": [_POINTER, _POINTER, _INT, _POINTER, _POINTER, _INT],
    "attend": [_POINTER, _POINTER, _POINTER, _INT, _POINTER, _INT, _POINTER, _INT, c_double],
}


def compile_kernels(shape: AttentionShape, block_size: int, dtype: torch.dtype) -> ctypes.CDLL:
    """Takes about a second. Raises `OSError` where there is no working C compiler."""
    constants = {
        "BFLOAT16": int(dtype == torch.bfloat16),
        "HEADS": shape.heads,
        "KV_HEADS": shape.kv_heads,
        "DIM": shape.head_dim,
        "BLOCK": block_size,
    }
    definitions = [f"-D{name}={value}" for name, value in constants.items()]
    return _build(*shlex.split(os.environ.get("CC", "cc")), *_FLAGS.split(), *definitions)


@cache
def _build(*command: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        sources, built = Path(__file__).parent.glob("*.c"), Path(folder, "kernels.so")
        run = subprocess.run(
            [*command, *sources, "-o", built, "-lm"], capture_output=True, text=True
        )
        if run.returncode:
            raise OSError(f"{command[0]} failed: {run.stderr}")
        library = ctypes.CDLL(str(built))
    for name, arguments in _SIGNATURES.items():
        if hasattr(library, name):  # some are only for some processors
            getattr(library, name).argtypes = arguments
    return library


class NativeBackend(CpuBackend):
    OTHER_KERNELS = "native attention and norms"

    def __init__(
        self, dtype: torch.dtype, threads: int, shape: AttentionShape, block_size: int
    ) -> None:
        super().__init__(dtype, threads)
        self._library_for = cache(lambda shape: compile_kernels(shape, block_size, dtype))
        self._library = self._library_for(shape)  # its norms serve any model
        self._tiles = TileMemory()

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        if not hasattr(self._library, "linear") or weight.shape[1] % 2:
            return super().linear(weight, bias)
        self._linears["native AVX-512 bfloat16"] += 1
        return TiledLinear(self._library, self._tiles, weight, bias)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        pointers = x.data_ptr(), residual.data_ptr(), weight.data_ptr()
        self._library.add_rms_norm(*pointers, *x.shape, eps)
        return x

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape
        out = gate_up.new_empty(rows, width // 2)
        self._library.silu_and_mul(gate_up.data_ptr(), out.data_ptr(), rows, width // 2)
        return out

    def rope(
        self, table: Tensor, positions: Tensor, shape: AttentionShape
    ) -> Callable[[Tensor], None]:
        rows, library = len(positions), self._library_for(shape)

        def rotate(qkv: Tensor) -> None:
            library.rope(qkv.data_ptr(), table.data_ptr(), positions.data_ptr(), rows)

        return rotate

    def attention(self, shape: AttentionShape, store: KVStore) -> Attention:
        for pool in store.pools.values():
            prefer_huge_pages(pool)
        return NativeAttention(shape, store, self.upload, self._library_for(shape))


class NativeAttention(TorchAttention):
    """A chunk reads its pages where they lie. Without tiles, long ones gain more from PyTorch."""

    def __init__(
        self, shape: AttentionShape, store: KVStore, upload: Upload, library: ctypes.CDLL
    ) -> None:
        super().__init__(shape, store, upload)
        self._library = library
        self._is_tiled = hasattr(library, "attend_tiled")
        self._queries: dict[PoolId, tuple[Tensor, Tensor]] = {}
        self._spans: dict[PoolId, list[Span]] = {}  # keeps alive the masks that queries point to

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        shape, kv, rows = self._shape, self._store.layers[layer], qkv.shape[0]
        pool = kv.by_slot.data_ptr(), self._store.pools[kv.pool].shape[2]
        blocks, offsets = self._slots[kv.pool]
        self._library.store(qkv.data_ptr(), *pool, blocks.data_ptr(), offsets.data_ptr(), rows)

        out = qkv.new_empty(rows, shape.heads * shape.head_dim)
        queries, pages = self._queries[kv.pool]
        work = (
            queries.data_ptr(),
            len(queries) // _CHUNK_FIELDS,
            pages.data_ptr(),
            kv.pool.window or 0,
        )
        self._library.attend(qkv.data_ptr(), out.data_ptr(), *pool, *work, shape.scale)
        if self._batches[kv.pool]:
            self._attend_batches(kv, qkv.view(rows, -1, shape.head_dim)[:, : shape.heads], out)
        return out

    def _plan_pool(self, pool: PoolId, spans: list[Span]) -> None:
        size, longer = self._store.block_size, []
        short = self._spans[pool] = []
        for span in spans:
            if span.tokens > MAX_NATIVE_TOKENS and not self._is_tiled:
                longer.append(span)
            else:
                short += split_tree(span, pool, size) if branches(span.chunk) else [span]
        queries, pages = array("q"), array("i")
        for row, chunk, sees in short:
            first, blocks = chunk.pages[pool]
            mask = (0, 0) if sees is None else (sees.shape[1], sees.ctypes.data)
            start, end = chunk.start - first * size, chunk.end - first * size
            # The last part has the most keys, so it should not be the last to begin.
            step = TILED_TOKENS if sees is None else end - start
            for at in reversed(range(start, end, step)):
                queries.extend((row + at - start, len(pages), at, min(at + step, end), *mask))
            pages += blocks
        self._queries[pool] = self._upload(np.array(queries)), self._upload(np.array(pages))
        super()._plan_pool(pool, longer)
