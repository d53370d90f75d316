"""Drafts from a second, smaller model."""

import numpy as np
from torch import Tensor

from workers.backends.attention import KVStore
from workers.backends.base import Backend, Executor
from workers.core.arrays import concatenated_ranges, ints
from workers.core.scheduler.step import Step
from workers.models.base import Model
from workers.runner.proposers.draft_runner import DraftRunner
from workers.runner.sampler import Sampler


class DraftModelRunner(DraftRunner):
    """One pass catches up with the known tokens, and one follows each draft but the last."""

    def __init__(
        self, backend: Backend, sampler: Sampler, model: Model, store: KVStore, execute: Executor
    ) -> None:
        super().__init__(backend, sampler)
        self.pools = store.pools
        self._model, self._store, self._execute = model, store, execute

    def propose(self, step: Step, tokens: Tensor) -> None:
        if not step.draft:
            return
        batch, drafts = step.draft.batch, step.drafts
        known_ends = batch.ends.copy()
        if drafts:
            known_ends[drafts.draft_chunks] -= drafts.counts - 1
        known, sizes = (
            batch.select(np.arange(len(batch)), batch.starts, known_ends),
            known_ends - batch.starts,
        )
        known.unread = sizes - 1
        rows = concatenated_ranges(batch.row_starts[:-1], batch.row_starts[:-1] + sizes)
        hidden = self._execute(known, self._upload(step.draft.tokens[rows]))
        if not drafts:
            return
        chunks = drafts.draft_chunks
        hidden = hidden[self._upload(known.row_starts[chunks + 1] - 1)]

        def logits_at(depth: int, count: int, previous: Tensor) -> Tensor:
            if not depth:
                return self._model.logits(hidden)
            ends = known_ends[chunks[:count]] + depth
            return self._model.logits(
                self._execute(batch.select(chunks[:count], ends - 1, ends), previous)
            )

        self._draft_chains(step, tokens, logits_at)

    def warm_up(self) -> None:
        batch = self._store.scratch_batch(ints(0), ints(2))
        self._model.logits(self._execute(batch, self._upload(ints(0, 0))))
