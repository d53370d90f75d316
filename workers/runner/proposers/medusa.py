"""Drafts from Medusa's heads, each of which guesses one position from the target's last state."""

import torch
from torch import Tensor

from workers.backends.base import Backend
from workers.core.scheduler.step import Chunk
from workers.models.families.medusa import Medusa
from workers.runner.batch import Batch
from workers.runner.proposers.draft_runner import DraftRunner, LastStates


class MedusaRunner(DraftRunner):
    def __init__(self, backend: Backend, heads: Medusa, width: int) -> None:
        super().__init__(backend)
        self._heads = heads
        like = torch.empty(0, width, dtype=backend.dtype, device=backend.device)
        self._last = LastStates(like, backend, heads.heads)

    def propose(self, batch: Batch, own: list[Chunk]) -> None:
        if drawings := [drawing for drawing in batch.drawings.values() if drawing.draw.drafts]:
            drawings.sort(key=lambda drawing: -len(drawing.rows))
            hidden = self._last.recall(drawings)
            self._draft_chains(
                batch, drawings, lambda depth, count, _: self._heads.logits(hidden[:count], depth)
            )

    def observe(self, batch: Batch, own: list[Chunk], states: Tensor, drawn: Tensor) -> None:
        if batch.drawings:
            self._last.keep(list(batch.drawings.values()), states[batch.ints(batch.drawn_rows)])
