"""What every way of answering a request has in common."""

from collections.abc import Callable, Iterable

from workers.core.scheduler.group import QueuePosition, SequenceGroup
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.step import SampleRequest
from workers.protocol.requests import FinishReason, Output, PrefillStats, Request, Sample

Emit = Callable[[Output], None]


class RequestGroup(SequenceGroup):
    def __init__(
        self, queue_position: QueuePosition, request: Request, choices: Iterable[int], emit: Emit
    ) -> None:
        self.request = request
        self.open_choices = set(choices)
        self._emit = emit
        self._has_sent_prefill_stats = False
        super().__init__(queue_position, self.new_lead())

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

    def take_prefill_stats(self, now_s: float) -> PrefillStats | None:
        """Only the first call gets it."""
        if self._has_sent_prefill_stats or self.began_s is None:
            return None
        self._has_sent_prefill_stats, prefill_s = (
            True,
            max(0.0, now_s - self.began_s - self.transfer_s),
        )
        return PrefillStats(self.prefilled_on, self.cached_tokens, prefill_s, self.transfer_s)

    def draw(self, sequence: Sequence) -> SampleRequest:
        request, prompt_tokens = self.request, sequence.prompt_tokens
        history = list(sequence.tokens) if request.sampling.reads_history else []
        ban = request.stop_tokens, prompt_tokens + request.min_tokens
        return SampleRequest(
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
    return Sequence([*prompt.tokens, *output], len(prompt), prompt, most_computed, choice)
