"""Drafts from an EAGLE-3 head, or from a multi-token prediction layer."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from workers.backends.attention import KVStore
from workers.backends.base import Executor
from workers.core.arrays import concatenated_ranges, ints
from workers.core.scheduler.step import DraftRoots, Step
from workers.models.families.eagle import Eagle3
from workers.models.families.mtp import Mtp
from workers.runner.proposers.draft_runner import DraftContext
from workers.runner.proposers.last_states import LastStates
from workers.runner.proposers.network import DraftNetwork
from workers.runner.proposers.stepwise import StepwiseRunner

Head = Eagle3 | Mtp


class EagleRunner(StepwiseRunner):
    """The head runs behind the target on every row, and drafts by feeding on its own states.

    What it writes while drafting is overwritten as they are verified, from the target's states.
    """

    input_shift = 1
    reads_every_row = True

    def __init__(
        self, context: DraftContext, head: Head, like: Tensor, store: KVStore, execute: Executor
    ) -> None:
        self._like = like.new_empty(0, head.hidden)
        super().__init__(context, DraftNetwork(self._like, [head.logits], head.inputs, execute))
        self.taps, self.pools = head.taps, store.pools
        self._head, self._store, self._execute = head, store, execute
        self._last = LastStates(context, self._like)
        self._no_samples = context.tokens.inputs[:1]
        padding = ints(0), ints(0), ints(-1), like.new_empty(0, head.tapped_size), self._no_samples
        self._inputs = context.graphs.capture(partial(_inputs_behind_target, head), *padding)

    def root_states(self, step: Step, roots: DraftRoots) -> Tensor:
        return self._last.recall(roots)

    def observe(self, step: Step, states: Tensor, sampled: Tensor | None) -> None:
        if not (step.draft and step.batch):
            return
        row_starts, chunks = step.batch.row_starts, step.draft.target_chunks
        target_rows = concatenated_ranges(row_starts[chunks], row_starts[chunks + 1])
        sample_of_row = np.full(step.batch.num_rows, -1)
        if step.samples:
            sample_of_row[step.samples.rows] = np.arange(len(step.samples))
        samples, tapped = sample_of_row[target_rows], states[:, -self._head.tapped_size :]
        sampled = self._no_samples if sampled is None else sampled
        (inputs,) = self._inputs(target_rows, step.draft.tokens, samples, tapped, sampled)
        own_states = self._execute(step.draft.batch, inputs)
        if len(sampled_rows := (samples >= 0).nonzero()[0]):
            self._last.keep(step, own_states, sampled_rows, samples[sampled_rows])

    def warm_up(self) -> None:
        inputs = self._like.new_zeros(2, self._head.input_size)
        states = self._execute(self._store.scratch_batch(ints(0), ints(2)), inputs)
        if isinstance(self._head, Eagle3):  # the other's logits are the target's
            self._head.logits(states)


def _inputs_behind_target(
    head: Head, rows: Tensor, known: Tensor, samples: Tensor, tapped: Tensor, sampled: Tensor
) -> list[Tensor]:
    # A row that is kept is followed by the token sampled there, drafted or not.
    following = torch.where(samples < 0, known, sampled[samples])
    return [head.inputs(following, head.fuse(tapped[rows]))]
