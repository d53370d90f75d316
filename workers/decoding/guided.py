"""Generation under a grammar. What is allowed follows from the output alone, so it recovers too."""

from collections.abc import Callable

from workers.decoding.generation import Generation
from workers.scheduling.sequence import Sequence
from workers.scheduling.step import Chunk, Draw, Guide, Result

# For the sequences of one request. Each guide reads its sequence's tokens as they grow.
NewGuides = Callable[[str, list[Sequence]], list[Guide]]


class GuidedGeneration(Generation):
    def follow_grammar(self, new_guides: NewGuides, reject: Callable[[str], None]) -> None:
        """Before it is scheduled."""
        self._may_stream, self._reject = False, reject
        guides = new_guides(self.request.grammar, list(self._choices.values()))
        self._guides = dict(zip(self._choices, guides, strict=True))

    def goal(self, sequence: Sequence) -> int:
        """The prompt is computed while the grammar compiles. Only the draw waits."""
        goal = super().goal(sequence)
        if sequence is self._stem or self._guides[sequence.choice].is_ready:
            return goal
        return min(goal, len(sequence.tokens) - 1)

    def reading(self, sequence: Sequence) -> Draw:
        draw = super().reading(sequence)
        draw.guide = self._guides[sequence.choice]
        return draw

    def take(self, sequence: Sequence, chunk: Chunk, result: Result | None) -> None:
        if chunk.reading and (error := self._guides[sequence.choice].error):
            self._reject(error)  # which reaches the ingress before this step's token
        super().take(sequence, chunk, result)
