"""Drafts from an EAGLE-3 head."""

import torch
from torch import Tensor

from workers.backends.attention import KVStore
from workers.backends.base import Backend, Executor
from workers.core.scheduler.step import Chunk
from workers.models.families.eagle import Eagle3
from workers.runner.batch import Batch
from workers.runner.proposers.draft_runner import DraftRunner, LastStates, drafting


class EagleRunner(DraftRunner):
    """The head runs behind the target on every row, and drafts by feeding on its own states.

    What it writes while drafting is overwritten in the same step, from the target's true states.
    """

    def __init__(
        self, backend: Backend, head: Eagle3, store: KVStore, execute: Executor, most_drafts: int
    ) -> None:
        super().__init__(backend)
        self.taps, self.pools = head.taps, store.pools
        self._head, self._store, self._execute = head, store, execute
        self._like = torch.empty(0, head.hidden, dtype=backend.dtype, device=backend.device)
        self._last = LastStates(self._like, backend, most_drafts)

    def propose(self, batch: Batch, own: list[Chunk]) -> None:
        if not (chains := drafting(batch, own)):
            return
        head, size = self._head, self._store.block_size
        hidden = self._last.recall(list(chains.values()))

        def logits_at(depth: int, count: int, drafts: Tensor) -> Tensor:
            nonlocal hidden
            if depth:
                parts = [c.part(c.start + depth - 1, c.start + depth, size) for c in chains][:count]
                hidden = self._execute(parts, head.inputs(drafts, hidden[:count]))
            return head.logits(hidden)

        self._draft_chains(batch, list(chains.values()), logits_at)

    def observe(self, batch: Batch, own: list[Chunk], states: Tensor, drawn: Tensor) -> None:
        if not own:
            return
        following = [0] * len(states)
        rows, drawings, drawn_rows = list[int](), [], list[int]()
        for chunk in own:
            assert chunk.serves
            first = batch.rows[chunk.serves].start
            following[first : first + len(chunk.tokens)] = chunk.tokens
            rows += batch.rows[chunk.serves]
            if drawing := batch.drawings.get(chunk.serves):
                drawings.append(drawing)
                drawn_rows += range(len(rows) - len(drawing.rows), len(rows))
        # A row that is kept is followed by the token drawn there, whether or not it was drafted.
        tokens, index = batch.ints(following), batch.ints(rows)
        tokens[batch.ints(batch.drawn_rows)] = drawn
        hidden = self._execute(
            own, self._head.inputs(tokens[index], self._head.fuse(states[index]))
        )
        if drawings:
            self._last.keep(drawings, hidden[batch.ints(drawn_rows)])

    def warm_up(self) -> None:
        inputs = self._like.new_zeros(2, self._head.input_size)
        self._head.logits(self._execute([self._store.scratch_chunk(2)], inputs))
