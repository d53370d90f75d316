"""Drafts from a second, smaller model."""

import numpy as np
from torch import Tensor

from workers.backends.attention import KVStore
from workers.backends.base import Executor
from workers.core.arrays import Ints, concatenated_ranges, ints
from workers.core.scheduler.step import DraftBatch, DraftRoots, Step
from workers.models.base import Model
from workers.runner.proposers.draft_runner import DraftContext
from workers.runner.proposers.network import DraftNetwork
from workers.runner.proposers.stepwise import StepwiseRunner


class DraftModelRunner(StepwiseRunner):
    """One pass catches up with the known tokens, and one follows each level but the last."""

    def __init__(
        self, context: DraftContext, model: Model, like: Tensor, store: KVStore, execute: Executor
    ) -> None:
        like_states = like.new_empty(0, model.hidden_size)
        drafter = DraftNetwork(like_states, [model.logits], lambda tokens, _: tokens, execute)
        super().__init__(context, drafter)
        self.pools = store.pools
        self._tokens, self._model = context.tokens, model
        self._store, self._execute = store, execute
        self._take = context.graphs.capture(lambda rows, x: [x[rows]], ints(0), like_states)

    def root_states(self, step: Step, roots: DraftRoots) -> Tensor:
        assert step.draft
        batch = step.draft.batch
        known_ends = batch.ends.copy()
        known_ends[roots.chunks] = roots.first_positions
        last_rows = (known_ends - batch.starts).cumsum() - 1
        return self._take(last_rows[roots.chunks], self._run_known(step.draft, known_ends))[0]

    def catch_up(self, step: Step) -> None:
        if step.draft:
            self._run_known(step.draft, step.draft.batch.ends)

    def warm_up(self) -> None:
        batch = self._store.scratch_batch(ints(0), ints(2))
        self._model.logits(self._execute(batch, self._tokens.resolve(ints(0, 0), None)))

    def _run_known(self, draft: DraftBatch, ends: Ints) -> Tensor:
        """Compute each chunk up to these ends, where its known tokens stop."""
        batch, pending = draft.batch, draft.pending
        known = batch.select(np.arange(len(batch)), batch.starts, ends)
        sizes, first_rows = ends - batch.starts, batch.row_starts[:-1]
        known.unread, rows = sizes - 1, concatenated_ranges(first_rows, first_rows + sizes)
        pending = pending and pending._replace(rows=rows.searchsorted(pending.rows))
        return self._execute(known, self._tokens.resolve(draft.tokens[rows], pending))
