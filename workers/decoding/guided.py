"""Generation under a grammar. What is allowed follows from the output alone, so it recovers too."""

from collections.abc import Callable

from workers.decoding.generation import Generation
from workers.scheduling.sequence import Sequence
from workers.scheduling.step import Chunk, Draw, Guide, Result

# From a grammar, a sequence's own list of tokens, and where its output begins there.
NewGuide = Callable[[str, list[int], int], Guide]


class GuidedGeneration(Generation):
    def follow_grammar(self, new_guide: NewGuide, reject: Callable[[str], None]) -> None:
        """Before it is scheduled."""
        self._may_stream, self._reject = False, reject
        self._guides = {
            choice: new_guide(self.request.grammar, sequence.tokens, sequence.prompt_tokens)
            for choice, sequence in self._choices.items()
        }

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
