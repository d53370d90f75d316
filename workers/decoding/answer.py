"""What every way of answering a request has in common."""

from collections.abc import Callable, Iterable

from workers.request import FinishReason, Output, Request, Sample
from workers.scheduling.group import Group, Turn
from workers.scheduling.sequence import Sequence
from workers.scheduling.step import Draw

Emit = Callable[[Output], None]


class Answer(Group):
    def __init__(self, arrival: Turn, request: Request, choices: Iterable[int], emit: Emit) -> None:
        self.request = request
        self.open_choices = set(choices)
        self._emit = emit
        super().__init__(arrival, self.new_lead())

    def stop(self, choice: int) -> None:
        self.open_choices.discard(choice)
        if not self.open_choices:
            self.finish()

    def on_preempt(self) -> None:
        self.sequences = [self.new_lead()]

    def new_lead(self) -> Sequence:
        return new_sequence(self.request)

    def emit(self, choice: int, samples: list[Sample], finish: FinishReason | None) -> None:
        if finish:
            self.stop(choice)
        self._emit(Output(self.request.id, choice, samples, finish, self.cached_tokens))

    def draw(self, sequence: Sequence) -> Draw:
        request, prompt_tokens = self.request, sequence.prompt_tokens
        history = list(sequence.tokens) if request.sampling.has_penalties else []
        ban = request.stop_tokens, prompt_tokens + request.min_tokens
        return Draw(
            request.sampling, sequence.choice, sequence.length, prompt_tokens, history, *ban
        )

    def finish_reason(self, token: int, output_tokens: int) -> FinishReason | None:
        if token in self.request.stop_tokens:
            return "stop"
        return "length" if output_tokens >= self.request.max_tokens else None


def new_sequence(request: Request, output: Iterable[int] = (), choice: int = 0) -> Sequence:
    prompt = request.prompt
    # The last token sampled is never fed back.
    most_computed = len(prompt) + request.max_tokens - 1
    return Sequence([*prompt, *output], len(prompt), request.salt, most_computed, choice)
