"""Keeps the device's token counts in step with the sequences that have penalties."""

from itertools import chain

import numpy as np

from workers.core.arrays import Ints, ints
from workers.core.scheduler.slots import SlotTable
from workers.core.scheduler.step import CountUpdate


class TokenCountTracker:
    """Gives such sequences a row of counts each, and lists the tokens that the rows lack.

    There are as many rows as a step has sequences. More sequences than that may run, and then the
    row that has gone longest without use is taken over, and counted afresh if its owner returns.
    """

    def __init__(self, slots: SlotTable, rows: int) -> None:
        self._slots = slots
        self._owners = [0] * rows
        self._last_used = np.zeros(rows, np.int64)

    def update(self, slots: Ints, step: int) -> CountUpdate:
        """Bring the rows of those with penalties up to their known tokens, for that step."""
        table, prompts = self._slots, []
        penalised, rows, lacks_rows = table.view(slots).penalised
        if lacks_rows:
            self._last_used[rows[rows >= 0]] = step
            prompts = self._assign_rows(penalised[rows < 0].tolist(), step)
            rows = table.params["count_row"][penalised]
        self._last_used[rows] = step
        starts, ends = table.counted_tokens[penalised], table.num_tokens[penalised]
        table.counted_tokens[penalised] = ends
        if np.count_nonzero(ends - starts == 1) == len(rows):
            tokens = table.last_token[penalised]
        else:
            tokens, rows = table.gather_tokens(penalised, starts, ends), rows.repeat(ends - starts)
        update = CountUpdate(prompts, rows, tokens)
        return self._with_removals(update, penalised) if table.removed_tokens else update

    def _assign_rows(self, slots: list[int], step: int) -> list[tuple[list[int], list[int]]]:
        table, count_rows = self._slots, self._slots.params["count_row"]
        table.version += 1
        by_prompt: dict[int, tuple[list[int], list[int]]] = {}  # forks upload their prompt once
        for slot in slots:
            row = int(self._last_used.argmin())
            assert self._last_used[row] < step
            if count_rows[self._owners[row]] == row:
                count_rows[self._owners[row]] = -1
            count_rows[slot], self._owners[row], self._last_used[row] = row, slot, step
            prompt = table.sequences[slot].prompt.tokens
            by_prompt.setdefault(id(prompt), ([], prompt))[0].append(row)
            table.counted_tokens[slot] = len(prompt)
            table.removed_tokens.pop(slot, None)
        return list(by_prompt.values())

    def _with_removals(self, update: CountUpdate, slots: Ints) -> CountUpdate:
        """Also take out the tokens that beams dropped when they followed another."""
        table = self._slots
        due = list(table.removed_tokens.keys() & slots.tolist())
        removed = [table.removed_tokens.pop(slot) for slot in due]
        rows = table.params["count_row"][due].repeat(ints(*map(len, removed)))
        return update._replace(removed=(rows, ints(*chain.from_iterable(removed))))
