"""Drafts from a second, smaller model."""

from itertools import accumulate, chain

import torch
from torch import Tensor

from workers.backends.attention import KVStore
from workers.backends.base import Backend, Executor
from workers.core.scheduler.step import Chunk
from workers.models.base import Model
from workers.runner.batch import Batch
from workers.runner.proposers.draft_runner import DraftRunner, drafting


class DraftModelRunner(DraftRunner):
    def __init__(self, backend: Backend, model: Model, store: KVStore, execute: Executor) -> None:
        super().__init__(backend)
        self.pools = store.pools
        self._device = backend.device
        self._model, self._store, self._execute = model, store, execute

    def propose(self, batch: Batch, own: list[Chunk]) -> None:
        """One pass catches up with the known tokens, and one follows each draft but the last."""
        if not own:
            return
        size = self._store.block_size
        known = [chunk.part(chunk.start, chunk.start + len(chunk.tokens), size) for chunk in own]
        for chunk in known:
            chunk.unread = chunk.end - chunk.start - 1
        hidden = self._execute(known, batch.ints([*chain.from_iterable(c.tokens for c in own)]))
        if not (chains := drafting(batch, own)):
            return
        ends = dict(zip(own, accumulate(len(chunk.tokens) for chunk in own), strict=True))
        hidden = hidden[batch.ints([ends[chunk] - 1 for chunk in chains])]

        def logits_at(depth: int, count: int, drafts: Tensor) -> Tensor:
            if not depth:
                return self._model.logits(hidden)
            positions = [(c, d.draw.position + depth) for c, d in chains.items()][:count]
            parts = [chunk.part(position - 1, position, size) for chunk, position in positions]
            return self._model.logits(self._execute(parts, drafts))

        self._draft_chains(batch, list(chains.values()), logits_at)

    def warm_up(self) -> None:
        tokens = torch.zeros(2, dtype=torch.int64, device=self._device)
        self._model.logits(self._execute([self._store.scratch_chunk(2)], tokens))
