"""The work chosen for one step, within its budgets."""

from typing import NamedTuple

from workers.cache.capacity import TARGET, Capacity
from workers.cache.table import BlockTable
from workers.scheduling.group import Group, PendingToken, Sequence
from workers.scheduling.step import Chunk, Step


class Work(NamedTuple):
    group: Group
    sequence: Sequence
    table: BlockTable
    end: int


class Plan:
    """Until `launch` it only allocates blocks, so an unfinished plan can be thrown away."""

    def __init__(self, capacity: Capacity) -> None:
        self.work: list[Work] = []
        self.chunks: list[Chunk] = []
        self._block_size = capacity.block_size
        self._tokens_left = dict(capacity.batch_tokens)
        self._chunks_left = dict.fromkeys(capacity.batch_tokens, capacity.sequences)

    @property
    def full(self) -> bool:
        return not (self._tokens_left[TARGET] and self._chunks_left[TARGET])

    def add(self, group: Group) -> bool:
        """Plan as much of the group as the budgets allow. False if a pool is short."""
        for sequence in group.sequences:
            if sequence.finished:
                continue
            goal = group.goal(sequence)
            for model, table in sequence.tables.items():
                # A token still being sampled reaches only the model that samples it.
                end = self._claim(
                    table, goal if model == TARGET else min(goal, len(sequence.tokens))
                )
                if end > table.scheduled:
                    if not table.grow(end):
                        return False
                    self.work.append(Work(group, sequence, table, end))
        return True

    def launch(self) -> Step:
        step: Step = {}
        draws = 0
        for group, sequence, table, end in self.work:
            start, pending = table.scheduled, sequence.latest_draw
            carried_from = pending.draw if pending and end > len(sequence.tokens) else None
            draw = None
            if table.model == TARGET and end == sequence.length:
                draw = group.draw(sequence)
                sequence.latest_draw = PendingToken(end, draws)
                draws += 1
            copies = table.copies if start == table.computed else []  # else already under way
            tokens = sequence.tokens[start:end]
            chunk = Chunk(
                start, end, tokens, table.pages(start, end), copies, None, draw, carried_from
            )
            self.chunks.append(chunk)
            step.setdefault(table.model, []).append(chunk)
            table.scheduled = end
            sequence.chunks_in_flight += 1
        return step

    def _claim(self, table: BlockTable, goal: int) -> int:
        """Spend budget on the table's next chunk, and return where that ends."""
        model, start = table.model, table.scheduled
        if goal <= start or not self._chunks_left[model]:
            return start
        self._chunks_left[model] -= 1
        end = min(goal, start + self._tokens_left[model])
        self._tokens_left[model] -= end - start
        boundary = end - end % self._block_size
        return boundary if end < goal and boundary > start else end
