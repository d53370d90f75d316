"""Generation under a grammar. What is allowed follows from the output alone, so it recovers too."""

from collections.abc import Callable

from workers.core.modes.generation import Generation
from workers.core.scheduler.plan import Plan
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.step import Chunk, Guide, Result, SampleRequest
from workers.protocol.capacity import TARGET
from workers.protocol.requests import Request

# For the sequences of one request. Each guide reads its sequence's tokens as they grow.
NewGuides = Callable[[Request, list[Sequence]], list[Guide]]


class GuidedGeneration(Generation):
    def follow_grammar(self, new_guides: NewGuides, reject: Callable[[str], None]) -> None:
        """Before it is scheduled."""
        self._may_stream, self._reject, self._is_rejected = False, reject, False
        guides = new_guides(self.request, list(self._choices.values()))
        self._guides = dict(zip(self._choices, guides, strict=True))

    def stop(self, choice: int) -> None:
        if guide := self._guides.pop(choice, None):
            guide.close()
        super().stop(choice)

    def plan(self, plan: Plan) -> bool:
        """A request whose grammar has failed draws nothing more, and its ingress aborts it."""
        error = next((guide.error for guide in self._guides.values() if guide.error), "")
        if error and not self._is_rejected:
            self._is_rejected = True
            self._reject(error)
        return super().plan(plan)

    def goal(self, sequence: Sequence) -> int:
        """The prompt is computed while the grammar compiles. Only the draw waits for its mask."""
        goal, known = super().goal(sequence), len(sequence.tokens)
        if sequence is self._stem or (guide := self._guides[sequence.choice]).is_quick:
            return goal
        is_drawing = sequence.length > known
        return goal if not is_drawing and guide.prepare() else min(goal, known - 1)

    def reading(self, sequence: Sequence) -> SampleRequest:
        draw = super().reading(sequence)
        draw.guide = self._guides[sequence.choice]
        return draw

    def take(self, sequence: Sequence, chunk: Chunk, result: Result | None) -> None:
        if not (isinstance(draw := chunk.reading, SampleRequest) and draw.is_void):
            return super().take(sequence, chunk, result)
        # Its guide has not been quick since this step was launched, so no later one builds on it.
        sequence.commit(draw.position - 1)
        sequence.tables[TARGET].roll_back()
        sequence.latest_draw = -1
        return None
