"""Plain generation: `n` choices sampled independently from one prompt."""

from collections.abc import Callable

from workers.cache.geometry import Footprint
from workers.request import FinishReason, Output, Request, Sample
from workers.scheduling.group import Group, Sequence
from workers.scheduling.step import Draw


class Generation(Group):
    """Several choices start as one stem, which computes all but the last prompt token and forks."""

    def __init__(
        self,
        arrival: int,
        request: Request,
        outputs: dict[int, list[int]],
        emit: Callable[[Output], None],
    ) -> None:
        self.request = request
        self._emit = emit
        self._choices = {
            choice: self._sequence(choice, tokens) for choice, tokens in outputs.items()
        }
        self._stem: Sequence | None = None
        super().__init__(arrival, self._new_lead())

    @property
    def open_choices(self) -> int:
        return len(self._choices)

    def stop(self, choice: int) -> None:
        if sequence := self._choices.pop(choice, None):
            sequence.finished = True
        if not self._choices:
            self.finish()

    def footprint(self) -> Footprint:
        prompt_tokens = len(self.request.prompt)
        longest = max((len(s.tokens) for s in self._choices.values()), default=prompt_tokens)
        # A stem forks even for a single choice, when the others have stopped meanwhile.
        width = max(len(self._choices), 2 if self._stem else 1)
        return Footprint(longest, width, shared=prompt_tokens - 1)

    def goal(self, sequence: Sequence) -> int:
        if sequence is self._stem:
            return sequence.prompt_tokens - 1
        return min(sequence.length, sequence.prompt_tokens + self.request.max_tokens - 1)

    def on_start(self) -> None:
        self.on_progress(self.lead)

    def on_progress(self, sequence: Sequence) -> None:
        if sequence is not self._stem:
            return
        if all(table.computed == self.goal(sequence) for table in sequence.tables.values()):
            for choice in self._choices.values():
                choice.tables = {model: table.fork() for model, table in sequence.tables.items()}
                choice.hashes = choice.hashes or list(sequence.hashes)
                self.sequences.append(choice)
            sequence.finished, self._stem = True, None

    def on_preempt(self) -> None:
        self.sequences = [self._new_lead()]

    def draw(self, sequence: Sequence) -> Draw:
        request = self.request
        history = list(sequence.tokens) if request.sampling.has_penalties else []
        position, prompt_tokens = sequence.length, sequence.prompt_tokens
        banned = (
            request.stop_tokens if position - prompt_tokens < request.min_tokens else frozenset()
        )
        return Draw(request.sampling, sequence.choice, position, prompt_tokens, history, banned)

    def accept(self, sequence: Sequence, samples: list[Sample]) -> None:
        accepted, finish = [], None
        for sample in samples:
            accepted.append(sample)
            sequence.tokens.append(sample.token)
            if finish := self._finish_reason(sequence):
                self.stop(sequence.choice)
                break
        self._emit(Output(self.request.id, sequence.choice, accepted, finish, self.cached_tokens))

    def _finish_reason(self, sequence: Sequence) -> FinishReason | None:
        if sequence.tokens[-1] in self.request.stop_tokens:
            return "stop"
        if len(sequence.tokens) - sequence.prompt_tokens >= self.request.max_tokens:
            return "length"
        return None

    def _new_lead(self) -> Sequence:
        self._stem = self._sequence(0, []) if len(self._choices) > 1 else None
        return self._stem or next(iter(self._choices.values()))

    def _sequence(self, choice: int, output: list[int]) -> Sequence:
        prompt = self.request.prompt
        return Sequence(prompt + output, len(prompt), self.request.salt, choice)
