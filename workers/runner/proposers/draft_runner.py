"""The interface of a draft model on the device. Nothing here waits for the device."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from kvtransfer.layout import PoolId
from workers.backends.base import Backend
from workers.core.arrays import Ints
from workers.core.scheduler.step import Step
from workers.runner.sampler import Sampler
from workers.runner.slot_buffer import SlotBuffer

# From a depth, how many sequences draft that deep, and their drafts at the depth before.
DraftLogits = Callable[[int, int, Tensor], Tensor]


class DraftRunner:
    """Makes a step's drafts. This one makes none, which serves drafts that the host looks up."""

    taps: tuple[int, ...] = ()  # the target's layers whose inputs it reads

    def __init__(self, backend: Backend, sampler: Sampler) -> None:
        self.pools: dict[PoolId, Tensor] = {}
        self._upload, self._sampler = backend.upload, sampler

    def propose(self, step: Step, tokens: Tensor) -> None:
        """Before the target runs, write a token for each draft into its input `tokens`."""

    def observe(self, step: Step, states: Tensor, sampled: Tensor | None) -> None:
        """After the target has run: its output for each row, and its token for each sampled row."""

    def warm_up(self) -> None:
        """Run each kernel once."""

    def _draft_chains(self, step: Step, tokens: Tensor, logits_at: DraftLogits) -> None:
        """Sample each chain with the target's own noise, which makes the two likely to agree."""
        assert step.drafts and step.samples
        roots, counts, drafts = step.drafts.roots, step.drafts.counts, tokens[:0]
        for depth in range(counts[0]):
            count = int(np.count_nonzero(counts > depth))
            logits = logits_at(depth, count, drafts[:count])
            rows = step.samples.take(roots[:count] + depth)
            drafts = self._sampler.choose(logits, rows, tokens)
            tokens[self._upload(rows.rows + 1)] = drafts


class LastStates:
    """A state for each sampled row of each slot. The next step knows which row was accepted."""

    def __init__(self, like: Tensor, backend: Backend, most_drafts: int) -> None:
        self._buffer = SlotBuffer(like, backend.upload)
        self._rows_per_slot = most_drafts + 1

    def keep(self, step: Step, states: Tensor, rows: Ints | slice = slice(None)) -> None:
        """Keep the states of these rows of the step's samples."""
        assert step.samples
        places = step.samples.slots * self._rows_per_slot + (
            step.drafts.nodes if step.drafts else 0
        )
        self._buffer.write(places[rows], states)

    def recall(self, step: Step) -> Tensor:
        """The state before the last known token of each sequence that drafts in this step."""
        assert step.samples and step.drafts
        slots = step.samples.slots[step.drafts.roots]
        return self._buffer.read(slots * self._rows_per_slot + step.drafts.previous_nodes)
