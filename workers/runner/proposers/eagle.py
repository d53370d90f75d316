"""Drafts from an EAGLE-3 head."""

import numpy as np
import torch
from torch import Tensor

from workers.backends.attention import KVStore
from workers.backends.base import Backend, Executor
from workers.core.arrays import concatenated_ranges, ints
from workers.core.scheduler.step import Step
from workers.models.families.eagle import Eagle3
from workers.runner.proposers.draft_runner import DraftRunner, LastStates
from workers.runner.sampler import Sampler


class EagleRunner(DraftRunner):
    """The head runs behind the target on every row, and drafts by feeding on its own states.

    What it writes while drafting is overwritten in the same step, from the target's true states.
    """

    def __init__(
        self,
        backend: Backend,
        sampler: Sampler,
        head: Eagle3,
        store: KVStore,
        execute: Executor,
        most_drafts: int,
    ) -> None:
        super().__init__(backend, sampler)
        self.taps, self.pools = head.taps, store.pools
        self._head, self._store, self._execute = head, store, execute
        self._like = torch.empty(0, head.hidden, dtype=backend.dtype, device=backend.device)
        self._last = LastStates(self._like, backend, most_drafts)

    def propose(self, step: Step, tokens: Tensor) -> None:
        if not (step.drafts and step.draft):
            return
        head, batch, chunks = self._head, step.draft.batch, step.drafts.draft_chunks
        hidden = self._last.recall(step)

        def logits_at(depth: int, count: int, previous: Tensor) -> Tensor:
            nonlocal hidden
            if depth:
                ends = batch.starts[chunks[:count]] + depth
                own = batch.select(chunks[:count], ends - 1, ends)
                hidden = self._execute(own, head.inputs(previous, hidden[:count]))
            return head.logits(hidden)

        self._draft_chains(step, tokens, logits_at)

    def observe(self, step: Step, states: Tensor, sampled: Tensor | None) -> None:
        if not (step.draft and step.batch):
            return
        upload, row_starts, chunks = self._upload, step.batch.row_starts, step.draft.target_chunks
        target_rows = concatenated_ranges(row_starts[chunks], row_starts[chunks + 1])
        following, own_rows = upload(step.draft.tokens), None
        if step.samples and sampled is not None:
            own_row_of = np.full(step.batch.num_rows, -1)
            own_row_of[target_rows] = np.arange(len(target_rows))
            followed = (own_row_of[step.samples.rows] >= 0).nonzero()[0]
            if len(followed):
                # A row that is kept is followed by the token sampled there, drafted or not.
                own_rows = upload(own_row_of[step.samples.rows[followed]])
                following[own_rows] = sampled[upload(followed)]
        fused = self._head.fuse(states[upload(target_rows)])
        hidden = self._execute(step.draft.batch, self._head.inputs(following, fused))
        if own_rows is not None:
            self._last.keep(step, hidden[own_rows], followed)

    def warm_up(self) -> None:
        inputs = self._like.new_zeros(2, self._head.input_size)
        self._head.logits(self._execute(self._store.scratch_batch(ints(0), ints(2)), inputs))
