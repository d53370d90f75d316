"""Plain generation: `n` choices sampled independently from one prompt, with or without drafts."""

from kvtransfer.blocks import Footprint
from workers.core.drafts.verifier import verify
from workers.core.modes.request_group import Emit, RequestGroup, new_sequence
from workers.core.scheduler.draft_scheduler import DraftScheduler
from workers.core.scheduler.group import QueuePosition
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.step import Chunk, Result, SampleRequest, SampleResult
from workers.core.scheduler.streams import Stream
from workers.protocol.capacity import TARGET
from workers.protocol.requests import Output, Request, Sample


class Generation(RequestGroup):
    """Several choices start as one stem, which computes all but the last prompt token and forks."""

    def __init__(
        self,
        queue_position: QueuePosition,
        request: Request,
        outputs: dict[int, list[int]],
        emit: Emit,
        streamed: list[Output],
        draft_scheduler: DraftScheduler,
    ) -> None:
        """Its streams add to `streamed`, which is also where `emit` puts an output."""
        self._streamed = streamed
        if request.max_tokens > 1:  # the first token is never drafted
            self.draft_scheduler = draft_scheduler
        self._choices = {i: new_sequence(request, output, i) for i, output in outputs.items()}
        self._stem: Sequence | None = None
        self._may_stream = not (draft_scheduler.is_active or request.sampling.reads_history)
        super().__init__(queue_position, request, outputs, emit)

    def stop(self, choice: int) -> None:
        if sequence := self._choices.pop(choice, None):
            sequence.finished = True
            self.streams = [stream for stream in self.streams if stream.sequence is not sequence]
        super().stop(choice)

    def on_preempt(self) -> None:
        self.streams = []
        super().on_preempt()

    def new_lead(self) -> Sequence:
        if len(self._choices) == 1:
            self._stem = None
            return next(iter(self._choices.values()))
        self._stem = stem = new_sequence(self.request)
        stem.most_computed = stem.prompt_tokens - 1
        return stem

    def footprint(self) -> Footprint:
        prompt_tokens = len(self.request.prompt)
        longest = max((len(s.tokens) for s in self._choices.values()), default=prompt_tokens)
        # A stem forks even for a single choice, when the others have stopped meanwhile.
        sequences = max(len(self._choices), 2 if self._stem else 1)
        return Footprint(longest, sequences, shared=prompt_tokens - 1)

    def on_progress(self, sequence: Sequence) -> None:
        if sequence is not self._stem:
            return
        if all(table.computed == sequence.most_computed for table in sequence.tables.values()):
            for choice in self._choices.values():
                choice.share_cache(sequence)
                self.sequences.append(choice)
            sequence.finished, self._stem = True, None

    def reading(self, sequence: Sequence) -> SampleRequest:
        return self.draw(sequence)

    def take(self, sequence: Sequence, chunk: Chunk, result: Result | None) -> None:
        if not isinstance(draw := chunk.reading, SampleRequest):
            return sequence.commit(chunk.end)
        assert isinstance(result, SampleResult)
        verdict = verify(draw.drafts, result)
        self.draft_scheduler.on_drawn(sequence, draw.drafts, verdict.accepted)
        self._append(sequence, verdict.samples)
        # Drafts past a stop were never appended. The rest of a path is computed in the next step.
        sequence.commit(min(draw.position + verdict.in_place, len(sequence.tokens) - 1))
        if draw.drafts:
            sequence.tables[TARGET].roll_back()
        choices = self._choices.values()
        if self._may_stream and not self.streams and all(s.slot is not None for s in choices):
            self.streams = [self._stream(choice) for choice in choices]
        return None

    def _stream(self, sequence: Sequence) -> Stream:
        request, table = self.request, sequence.tables[TARGET]
        assert sequence.slot is not None
        return Stream(
            group=self,
            sequence=sequence,
            table=table,
            slot=sequence.slot,
            request=request.id,
            params=request.sampling,
            stop_tokens=request.stop_tokens,
            banned_before=sequence.prompt_tokens + request.min_tokens,
            cached_tokens=self.cached_tokens,
            outputs=self._streamed,
            pages=table.pages(table.scheduled, table.scheduled + 1),
        )

    def _append(self, sequence: Sequence, samples: list[Sample]) -> None:
        kept, finish = [], None
        for sample in samples:
            kept.append(sample)
            sequence.tokens.append(sample.token)
            output_tokens = len(sequence.tokens) - sequence.prompt_tokens
            if finish := self.finish_reason(sample.token, output_tokens):
                break
        self.emit(sequence.choice, kept, finish)
