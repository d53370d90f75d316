"""The logprob of each token of a prompt."""

from typing import cast

from kvtransfer.blocks import Footprint
from workers.core.modes.request_group import Emit, RequestGroup
from workers.core.scheduler.group import QueuePosition
from workers.core.scheduler.plan import Plan
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.step import Chunk, PromptLogprobs, Result
from workers.protocol.capacity import TARGET
from workers.protocol.requests import EchoRequest, Sample


class Echo(RequestGroup):
    def __init__(
        self,
        queue_position: QueuePosition,
        request: EchoRequest,
        outputs: dict[int, list[int]],
        emit: Emit,
    ) -> None:
        self._rows_read = len(outputs[0])
        super().__init__(queue_position, request, outputs, emit)

    @property
    def reusable_tokens(self) -> int:
        return self._rows_read  # a cached token has no logits

    def footprint(self) -> Footprint:
        return self.request.footprint

    def plan(self, plan: Plan) -> bool:
        sequence, prompt = self.lead, self.request.prompt.tokens
        table, start = sequence.tables[TARGET], sequence.tables[TARGET].scheduled
        if sequence.finished or (end := plan.claim(table, len(prompt) - 1)) == start:
            return True
        chunk = plan.add(self, sequence, table, end, prompt[start:end])
        if chunk and end > (first := max(start, self._rows_read)):
            chunk.reading = PromptLogprobs(
                prompt[first + 1 : end + 1], self.request.sampling.logprobs or 0
            )
        return chunk is not None

    def take(self, sequence: Sequence, chunk: Chunk, result: Result | None) -> None:
        sequence.commit(chunk.end)
        if result is not None:
            self._rows_read = chunk.end
            is_last = chunk.end == len(self.request.prompt) - 1
            self.emit(0, cast(list[Sample], result), "length" if is_last else None)
