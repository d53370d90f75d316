"""Scoring many items against one query.

Items are packed behind the query as the paths of a tree, read, and rolled back. So the query's
windows never move, and nothing that an item wrote is ever cached.
"""

from bisect import bisect_right
from contextlib import nullcontext
from itertools import accumulate, chain

from kvtransfer.blocks import Footprint
from workers.core.arrays import ints
from workers.core.modes.request_group import RequestContext, RequestGroup
from workers.core.scheduler.group import Backlog
from workers.core.scheduler.plan import Chunks, Plan
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.slots import OWN_CHUNKS
from workers.core.scheduler.step import LabelLogprobs
from workers.core.scheduler.tree import Tree
from workers.protocol.capacity import TARGET
from workers.protocol.requests import Sample, ScoreRequest


class ScoringGroup(RequestGroup):
    """Gives the logprobs of the request's labels after the query and each item."""

    request: ScoreRequest

    def __init__(self, request: ScoreRequest, context: RequestContext) -> None:
        super().__init__(request, context)
        self._scored = len(context.outputs[0])
        self._starts = [0, *accumulate(map(len, request.items))]  # were they all end to end
        self._footprint = request.footprint

    def new_lead(self) -> Sequence:
        return Sequence(self.request.prompt, len(self.request.prompt), OWN_CHUNKS)

    def footprint(self) -> Footprint:
        return self._footprint

    def work_from(self, computed: int) -> Backlog:
        query, tokens = super().work_from(computed), self._starts[-1] - self._starts[self._scored]
        attended = len(self.request.prompt) + self._starts[-1] // len(self.request.items) // 2
        return Backlog(query.tokens + tokens, query.pairs + tokens * attended)

    def plan_chunk(self, plan: Plan) -> None:
        with plan.scoring_budget() if self._scored else nullcontext():
            self._plan_items(plan)

    def on_logprobs(self, samples: list[Sample]) -> None:
        self.lead.tables[TARGET].roll_back()
        self._scored += len(samples)
        self.emit(0, samples, "length" if self._scored == len(self.request.items) else None)

    def _plan_items(self, plan: Plan) -> None:
        """The next item is a plain continuation, in as many chunks as it takes. Others join it."""
        sequence, query_tokens = self.lead, len(self.request.prompt)
        table = sequence.tables[TARGET]
        if sequence.in_flight and table.scheduled > query_tokens:
            return
        item = self.request.items[self._scored]
        if not (chunk := plan.add_one(sequence, query_tokens + len(item))):
            return
        plan.extra_tokens[sequence.slot] = item
        if (end := chunk.ends.item()) == query_tokens + len(item):
            # Every running sequence is left a block to step with.
            spare = min(plan.spare_tokens, table.growth_limit(len(plan.slots)) - end)
            self._pack(plan, chunk, max(0, spare) if table.scheduled <= query_tokens else 0)

    def _pack(self, plan: Plan, chunk: Chunks, spare: int) -> None:
        """The chunk ends with the next item. Add those that fit, and read the end of each."""
        slot, following = self.lead.slot, self._starts[self._scored + 1]
        last = bisect_right(self._starts, following + spare) - 1
        last_row = chunk.ends.item() - chunk.starts.item() - 1
        rows = [last_row + end - following for end in self._starts[self._scored + 1 : last + 1]]
        plan.logits_requests[slot] = LabelLogprobs(rows, self.request.labels)
        if len(items := self.request.items[self._scored : last]) > 1:
            plan.extra_tokens[slot] = list(chain.from_iterable(items))
            plan.trees[slot] = Tree.of_paths(map(len, items))
            plan.extend(chunk, ints(self._starts[last] - following))
