"""Scoring many items against one query.

Items are packed behind the query as the paths of a tree, read, and rolled back. So the query's
windows never move, and nothing that an item wrote is ever cached.
"""

from bisect import bisect_right
from contextlib import nullcontext
from itertools import accumulate, chain
from typing import cast

from kvtransfer.blocks import Footprint
from workers.core.modes.request_group import Emit, RequestGroup
from workers.core.scheduler.group import Backlog, QueuePosition
from workers.core.scheduler.plan import Plan
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.step import Chunk, LabelLogprobs, Result
from workers.core.scheduler.tree import Tree
from workers.protocol.capacity import TARGET
from workers.protocol.requests import Sample, ScoreRequest


class Scoring(RequestGroup):
    request: ScoreRequest

    def __init__(
        self,
        queue_position: QueuePosition,
        request: ScoreRequest,
        outputs: dict[int, list[int]],
        emit: Emit,
    ) -> None:
        super().__init__(queue_position, request, outputs, emit)
        self._scored = len(outputs[0])
        self._starts = [0, *accumulate(map(len, request.items))]  # were they all end to end
        self._footprint = request.footprint

    def footprint(self) -> Footprint:
        return self._footprint

    def backlog(self, model: str = TARGET) -> int:
        return super().backlog(model) + self._item_tokens_left()

    def work_from(self, computed: int) -> Backlog:
        query, tokens = super().work_from(computed), self._item_tokens_left()
        attended = len(self.request.prompt) + self._starts[-1] // len(self.request.items) // 2
        return Backlog(query.tokens + tokens, query.pairs + tokens * attended)

    def plan(self, plan: Plan) -> bool:
        with plan.lasting() if self._scored else nullcontext():
            return self._plan_items(plan)

    def take(self, sequence: Sequence, chunk: Chunk, result: Result | None) -> None:
        sequence.commit(min(chunk.end, len(sequence.tokens)))
        if result is not None:
            sequence.tables[TARGET].roll_back()
            samples = cast(list[Sample], result)
            self._scored += len(samples)
            is_last = self._scored == len(self.request.items)
            self.emit(0, samples, "length" if is_last else None)

    def _item_tokens_left(self) -> int:
        return self._starts[-1] - self._starts[self._scored]

    def _plan_items(self, plan: Plan) -> bool:
        """The next item is a plain continuation, in as many chunks as it takes. Others join it."""
        sequence, query = self.lead, self.request.prompt.tokens
        table, start = sequence.tables[TARGET], sequence.tables[TARGET].scheduled
        if sequence.finished or (sequence.steps_in_flight and start > len(query)):
            return True
        first = self.request.items[self._scored]
        end = plan.claim(table, len(query) + len(first))
        if end == start:
            return True
        chunk = plan.add(self, sequence, table, end, (query + first)[start:end])
        if chunk and end == len(query) + len(first):
            spare = plan.spare(table, chunk) if start <= len(query) else 0
            self._pack(plan, chunk, max(0, spare))
        return chunk is not None

    def _pack(self, plan: Plan, chunk: Chunk, spare: int) -> None:
        """The chunk ends with the next item. Add those that fit, and read the end of each."""
        following = self._starts[self._scored + 1]
        last = bisect_right(self._starts, following + spare) - 1
        last_row = chunk.end - chunk.start - 1
        ends = self._starts[self._scored + 1 : last + 1]
        chunk.reading = LabelLogprobs(
            [last_row + end - following for end in ends], self.request.labels
        )
        if len(items := self.request.items[self._scored : last]) > 1:
            tree = Tree.of_paths(map(len, items))
            tokens = list(chain.from_iterable(items[1:]))
            plan.extend(self.lead.tables[TARGET], chunk, len(tokens), tokens, tree)
