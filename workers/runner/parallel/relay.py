"""Only the leader schedules, samples and drafts. The rest repeat its calls on the target."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from kvtransfer.layout import PoolId
from workers.backends.base import Executor
from workers.backends.collective import TensorParallelGroup
from workers.core.scheduler.step import Chunk

Rows = Callable[[Tensor], Tensor]


class RelayedCall(NamedTuple):
    """Its tensor follows by broadcast, since the leader's host may not know its values yet."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: list[Chunk]


class Relay:
    """Until it is given `tell`, as while they warm up, each rank makes the same calls by itself."""

    def __init__(self, ranks: TensorParallelGroup) -> None:
        self.tell: Callable[[RelayedCall], None] | None = None
        self._ranks = ranks
        self._works: dict[str, Executor] = {}

    def rows(self, name: str, work: Rows) -> Rows:
        if self._ranks.tp_size == 1:
            return work
        self._works[name] = lambda _, x: work(x)
        return lambda x: work(self._announced(name, x, []))

    def executor(self, execute: Executor, pools: Mapping[PoolId, Tensor]) -> Executor:
        if self._ranks.tp_size == 1:
            return execute

        def copy_and_execute(chunks: list[Chunk], tokens: Tensor) -> Tensor:
            copy_blocks(pools, chunks)
            return execute(chunks, tokens)

        self._works["execute"] = copy_and_execute
        return lambda chunks, tokens: execute(chunks, self._announced("execute", tokens, chunks))

    @torch.inference_mode()
    def repeat(self, call: RelayedCall) -> None:
        x = torch.empty(call.shape, dtype=call.dtype, device=self._ranks.device)
        self._ranks.broadcast(x)
        self._works[call.name](call.chunks, x)

    def _announced(self, name: str, x: Tensor, chunks: list[Chunk]) -> Tensor:
        if self.tell:
            bare = [Chunk(c.start, c.end, [], c.pages, c.copies, c.tree) for c in chunks]
            self.tell(RelayedCall(name, tuple(x.shape), x.dtype, bare))
            self._ranks.broadcast(x := x.contiguous())
        return x


def copy_blocks(pools: Mapping[PoolId, Tensor], chunks: Iterable[Chunk]) -> None:
    for chunk in [chunk for chunk in chunks if chunk.copies]:
        for pool, source, destination in chunk.copies:
            pools[pool][destination] = pools[pool][source]
