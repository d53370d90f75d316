"""What every draft model's runner shares: it finds the roots' states, and the rest follows."""

from abc import ABC, abstractmethod

from torch import Tensor

from workers.core.scheduler.draft_tree import DraftTree
from workers.core.scheduler.step import DraftRoots, Step
from workers.runner.proposers.chains import ChainMaker, chain_roots
from workers.runner.proposers.draft_runner import DraftContext, DraftRunner
from workers.runner.proposers.network import DraftNetwork
from workers.runner.proposers.trees import TreeMaker


class StepwiseRunner(DraftRunner, ABC):
    """Makes either chains or trees with a `DraftNetwork`, and captures graphs only for that."""

    input_shift = 0  # as in `DraftScheduler`

    def __init__(self, context: DraftContext, drafter: DraftNetwork) -> None:
        super().__init__()
        self._searches = context.config.searches
        self._maker = (TreeMaker if self._searches else ChainMaker)(context, drafter)

    def propose(self, step: Step) -> list[DraftTree]:
        if self._searches:
            roots = step.search.roots if step.search else None
        else:
            roots = chain_roots(step, self.input_shift)
        if not roots:
            self.catch_up(step)
            return []
        return self._maker.make(step, roots, self.root_states(step, roots)) or []

    @abstractmethod
    def root_states(self, step: Step, roots: DraftRoots) -> Tensor:
        """The states from which these sequences' first drafts come."""

    def catch_up(self, step: Step) -> None:
        """Do the draft model's part of a step in which it makes no drafts."""
