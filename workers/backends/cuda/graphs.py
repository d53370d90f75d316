"""Decode steps as CUDA graphs, one for each of a few batch sizes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from workers.backends.attention import Attention, ForwardBatch, KVStore
from workers.backends.base import Backend, Forward
from workers.core.scheduler.step import Chunk

BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256)


class DecodeGraph:
    def __init__(
        self,
        rows: int,
        forward: Forward,
        attention: Attention,
        store: KVStore,
        width: int,
        backend: Backend,
        capture: Callable[[Callable[[], Tensor]], Callable[[], Tensor]],
    ) -> None:
        self.rows = rows
        self._attention = attention
        self._backend = backend
        self._padding = store.scratch_chunk(1)
        self._positions = torch.zeros(rows, dtype=torch.int64, device=backend.device)
        self._inputs = torch.zeros_like(self._positions)
        if width:
            self._inputs = torch.zeros(rows, width, dtype=backend.dtype, device=backend.device)
        attention.plan([self._padding] * rows)
        self._replay = capture(
            lambda: forward(self._inputs, ForwardBatch(self._positions, attention.attend))
        )

    def run(self, chunks: list[Chunk], inputs: Tensor) -> Tensor:
        padded = chunks + [self._padding] * (self.rows - len(chunks))
        self._attention.plan(padded)
        self._inputs[: len(chunks)] = inputs
        self._positions.copy_(self._backend.upload(np.array([chunk.start for chunk in padded])))
        return self._replay()[: len(chunks)]


class GraphRecorder:
    """Its graphs share their memory, so capture the largest first and replay one at a time."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        work()  # kernels compile and load on first use, which cannot be captured
        graph = torch.cuda.CUDAGraph()
        # NIXL's threads may call CUDA meanwhile, for another engine in this process.
        with torch.cuda.graph(graph, pool=self._memory, capture_error_mode="thread_local"):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
