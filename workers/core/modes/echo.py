"""The logprob of each token of a prompt, for `echo` and `prompt_logprobs`."""

from kvtransfer.blocks import Footprint
from workers.core.modes.request_group import RequestContext, RequestGroup
from workers.core.scheduler.plan import Plan
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.slots import OWN_CHUNKS
from workers.core.scheduler.step import PromptLogprobs
from workers.protocol.requests import EchoRequest, Sample


class EchoGroup(RequestGroup):
    """Computes a prompt, and reads the logits of every row that it has not yet answered for."""

    def __init__(self, request: EchoRequest, context: RequestContext) -> None:
        self._rows_read = len(context.outputs[0])
        super().__init__(request, context)

    @property
    def reusable_tokens(self) -> int:
        return self._rows_read  # a cached token has no logits

    def new_lead(self) -> Sequence:
        return Sequence(self.request.prompt, len(self.request.prompt) - 1, OWN_CHUNKS)

    def footprint(self) -> Footprint:
        return self.request.footprint

    def plan_chunk(self, plan: Plan) -> None:
        sequence = self.lead
        if not (chunk := plan.add_one(sequence, sequence.max_computed)):
            return
        first, end = max(chunk.starts.item(), self._rows_read), chunk.ends.item()
        if end > first:
            following = sequence.tokens[first + 1 : end + 1]
            alternatives = self.request.sampling.logprobs or 0
            plan.logits_requests[sequence.slot] = PromptLogprobs(following, alternatives)

    def on_logprobs(self, samples: list[Sample]) -> None:
        self._rows_read += len(samples)
        self.emit(0, samples, "length" if self._rows_read == self.lead.max_computed else None)
