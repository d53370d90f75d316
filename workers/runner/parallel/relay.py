"""Only the leader schedules, samples and drafts. The rest repeat its calls on the target."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvtransfer.layout import PoolId
from workers.backends.base import Backend, Executor
from workers.backends.collective import TensorParallelGroup
from workers.core.scheduler.batch import Batch
from workers.runner.parallel.table_mirror import SentBatch, TableMirror, for_followers

RowFunction = Callable[[Tensor], Tensor]


class RelayedCall(NamedTuple):
    """A call for the followers to repeat.

    Its tensor follows by broadcast, since the leader's host may not know the values yet.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    batch: SentBatch | None


class Relay:
    """Wraps the target's functions so that every rank runs them when the leader calls one.

    Until it is given `tell`, as while they warm up, each rank makes the same calls by itself.
    """

    def __init__(self, ranks: TensorParallelGroup) -> None:
        self.tell: Callable[[RelayedCall], None] | None = None
        self._ranks = ranks
        self._works: dict[str, Callable[[Any, Tensor], Tensor]] = {}

    def rows(self, name: str, work: RowFunction) -> RowFunction:
        if self._ranks.tp_size == 1:
            return work
        self._works[name] = lambda _, x: work(x)
        return lambda x: work(self._announced(name, x, None))

    def executor(
        self, execute: Executor, backend: Backend, pools: Mapping[PoolId, Tensor], accepted: Tensor
    ) -> Executor:
        """`accepted` is this rank's tensor of the drafts by which a batch may be shifted."""
        if self._ranks.tp_size == 1:
            return execute

        def shift_and_execute(batch: Batch, tokens: Tensor) -> Tensor:
            if batch.shifts:
                self._ranks.broadcast(accepted)
            return execute(batch, tokens)

        mirror = TableMirror(len(pools))

        def copy_and_execute(sent: SentBatch, tokens: Tensor) -> Tensor:
            batch = mirror.receive(sent)
            backend.copy_blocks(pools, batch.copies)
            return shift_and_execute(batch, tokens)

        self._works["execute"] = copy_and_execute
        return lambda batch, tokens: shift_and_execute(
            batch, self._announced("execute", tokens, batch)
        )

    @torch.inference_mode()
    def repeat(self, call: RelayedCall) -> None:
        x = torch.empty(call.shape, dtype=call.dtype, device=self._ranks.device)
        self._ranks.broadcast(x)
        self._works[call.name](call.batch, x)

    def _announced(self, name: str, x: Tensor, batch: Batch | None) -> Tensor:
        if self.tell:
            sent = None if batch is None else for_followers(batch)
            self.tell(RelayedCall(name, tuple(x.shape), x.dtype, sent))
            self._ranks.broadcast(x := x.contiguous())
        return x
