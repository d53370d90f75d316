"""Drafts from Medusa's heads, each of which guesses one position from the target's last state."""

from functools import partial

from torch import Tensor

from workers.backends.products import Linear
from workers.core.scheduler.step import DraftRoots, Step
from workers.models.families.medusa import Medusa
from workers.runner.proposers.draft_runner import DraftContext
from workers.runner.proposers.last_states import LastStates
from workers.runner.proposers.network import DraftNetwork
from workers.runner.proposers.stepwise import StepwiseRunner


class MedusaRunner(StepwiseRunner):
    """Keeps the target's state at each sampled row, and runs the heads on the accepted one."""

    def __init__(self, context: DraftContext, medusa: Medusa, like_states: Tensor) -> None:
        heads = range(context.config.depth)
        logits: list[Linear] = [partial(medusa.logits, head=head) for head in heads]
        super().__init__(context, DraftNetwork(like_states, logits, lambda _, states: states))
        self._last = LastStates(context, like_states)

    def root_states(self, step: Step, roots: DraftRoots) -> Tensor:
        return self._last.recall(roots)

    def observe(self, step: Step, states: Tensor, sampled: Tensor | None) -> None:
        if step.samples:
            self._last.keep(step, states, step.samples.rows)
