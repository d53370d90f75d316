"""Drafts from ReDrafter, whose recurrent state reads each token that it has drafted."""

from torch import Tensor

from workers.core.arrays import ints
from workers.core.scheduler.step import DraftRoots, Step
from workers.models.families.redrafter import ReDrafter
from workers.runner.proposers.draft_runner import DraftContext
from workers.runner.proposers.last_states import LastStates
from workers.runner.proposers.network import DraftNetwork
from workers.runner.proposers.stepwise import StepwiseRunner


class ReDrafterRunner(StepwiseRunner):
    """Keeps the target's state at each sampled row, and starts from it and the token after it."""

    def __init__(self, context: DraftContext, model: ReDrafter, like_states: Tensor) -> None:
        like_own = like_states.new_empty(0, model.state_size)
        super().__init__(context, DraftNetwork(like_own, [model.logits], model.advance))
        self._last, inputs = LastStates(context, like_states), context.tokens.inputs

        def start(rows: Tensor, hidden: Tensor) -> list[Tensor]:
            # A graph's padding may find no token there.
            return [model.start(inputs[rows].clamp(min=0), hidden)]

        self._start = context.graphs.capture(start, ints(0), like_states)

    def root_states(self, step: Step, roots: DraftRoots) -> Tensor:
        return self._start(roots.samples.rows, self._last.recall(roots))[0]

    def observe(self, step: Step, states: Tensor, sampled: Tensor | None) -> None:
        if step.samples:
            self._last.keep(step, states, step.samples.rows)
