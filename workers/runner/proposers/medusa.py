"""Drafts from Medusa's heads, each of which guesses one position from the target's last state."""

import torch
from torch import Tensor

from workers.backends.base import Backend
from workers.core.scheduler.step import Step
from workers.models.families.medusa import Medusa
from workers.runner.proposers.draft_runner import DraftRunner, LastStates
from workers.runner.sampler import Sampler


class MedusaRunner(DraftRunner):
    """Keeps the target's state at each sampled row, and runs the heads on the accepted one."""

    def __init__(self, backend: Backend, sampler: Sampler, heads: Medusa, hidden_size: int) -> None:
        super().__init__(backend, sampler)
        self._heads = heads
        like = torch.empty(0, hidden_size, dtype=backend.dtype, device=backend.device)
        self._last = LastStates(like, backend, heads.heads)

    def propose(self, step: Step, tokens: Tensor) -> None:
        if step.drafts:
            hidden = self._last.recall(step)
            self._draft_chains(
                step, tokens, lambda depth, count, _: self._heads.logits(hidden[:count], depth)
            )

    def observe(self, step: Step, states: Tensor, sampled: Tensor | None) -> None:
        if step.samples:
            self._last.keep(step, states[self._upload(step.samples.rows)])
