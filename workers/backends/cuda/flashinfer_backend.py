"""CUDA in 16 bits: FlashInfer's kernels, and CUDA graphs for steps that only decode."""

from collections.abc import Callable
from functools import cached_property

import flashinfer
import torch
from torch import Tensor

from workers.backends.attention import Attention, AttentionShape, KVStore
from workers.backends.base import Executor, Forward
from workers.backends.cuda.backend import FLASHINFER_HEAD_DIMS, CudaBackend
from workers.backends.cuda.flashinfer_attention import DecodeAttention, PrefillAttention
from workers.backends.cuda.graphs import DecodeGraph, GraphRecorder, graph_sizes
from workers.backends.cuda.pinned_buffers import PinnedBuffers
from workers.core.scheduler.batch import Batch

WORKSPACE_BYTES = 384 << 20


class FlashInferBackend(CudaBackend):
    """A draft with another size of head gets PyTorch's rope and attention, and no graphs."""

    # Not made with the back end, since sizing takes what is held by then for another engine's.
    @cached_property
    def _workspace(self) -> Tensor:
        """All wrappers share it: it holds nothing from one kernel's run to the next."""
        return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=self.device)

    @property
    def kernels(self) -> str:
        return f"FlashInfer {flashinfer.__version__} (FA2), CUDA graphs"

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, plus_one: bool = False) -> Tensor:
        out: Tensor = (flashinfer.gemma_rmsnorm if plus_one else flashinfer.rmsnorm)(x, weight, eps)
        return out

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, plus_one: bool = False
    ) -> Tensor:
        norm = flashinfer.gemma_fused_add_rmsnorm if plus_one else flashinfer.fused_add_rmsnorm
        norm(x, residual, weight, eps)
        return x

    def norm_heads(
        self,
        qkv: Tensor,
        shape: AttentionShape,
        heads: range,
        weight: Tensor,
        eps: float,
        plus_one: bool,
    ) -> None:
        part = qkv.view(len(qkv), -1, shape.head_dim)[:, heads.start : heads.stop]
        if plus_one:  # whose kernel takes only two dimensions
            part.copy_(self.rms_norm(part.flatten(0, 1), weight, eps, plus_one).view_as(part))
        else:
            flashinfer.rmsnorm(part, weight, eps, out=part)

    def gelu_and_mul(self, gate_up: Tensor) -> Tensor:
        out: Tensor = flashinfer.gelu_tanh_and_mul(gate_up)
        return out

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        out: Tensor = flashinfer.silu_and_mul(gate_up)
        return out

    def rope(
        self, table: Tensor, positions: Tensor, shape: AttentionShape
    ) -> Callable[[Tensor], None]:
        if shape.head_dim not in FLASHINFER_HEAD_DIMS:
            return super().rope(table, positions, shape)
        widths = [heads * shape.head_dim for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]

        def rotate(qkv: Tensor) -> None:
            q, k, _ = qkv.split_with_sizes(widths, dim=1)
            flashinfer.apply_rope_with_cos_sin_cache_inplace(positions, q, k, shape.head_dim, table)

        return rotate

    def attention(self, shape: AttentionShape, store: KVStore) -> Attention:
        if shape.head_dim not in FLASHINFER_HEAD_DIMS:
            return super().attention(shape, store)
        return PrefillAttention(shape, store, self.upload, self._workspace)

    def executor(
        self, forward: Forward, shape: AttentionShape, store: KVStore, context: int, width: int = 0
    ) -> Executor:
        eager = super().executor(forward, shape, store, context, width)
        if shape.head_dim not in FLASHINFER_HEAD_DIMS:
            return eager
        # Each model's graphs have their own memory, so its result outlasts another's replay.
        capture, plan_buffers = GraphRecorder().capture, PinnedBuffers()
        graphs: list[DecodeGraph] = []
        for rows in reversed(graph_sizes(self.max_num_seqs)):
            attention = DecodeAttention(
                shape, store, self.upload, self._workspace, plan_buffers, rows, context
            )
            graphs.insert(0, DecodeGraph(rows, forward, attention, store, width, self, capture))

        def execute(batch: Batch, inputs: Tensor) -> Tensor:
            graph = next((graph for graph in graphs if graph.rows >= len(batch)), None)
            if graph and batch.only_decodes:
                return graph.run(batch, inputs)
            return eager(batch, inputs)

        return execute
