"""The device's side of speculation. Nothing here waits for the device."""

from collections.abc import Callable

from torch import Tensor

from kvtransfer.layout import PoolId
from workers.backends.base import Backend
from workers.core.scheduler.step import Chunk
from workers.runner.batch import Batch, Drawing
from workers.runner.sampler import Sampler
from workers.runner.slots import SlotBuffer


class DraftRunner:
    """This one does nothing, which is right where there are no drafts or the host makes them."""

    taps: tuple[int, ...] = ()  # the target's layers whose inputs it reads

    def __init__(self, backend: Backend) -> None:
        self.pools: dict[PoolId, Tensor] = {}
        self._sampler = Sampler(backend)

    def propose(self, batch: Batch, own: list[Chunk]) -> None:
        """Before the target runs, write a token for each draft into `batch.tokens`."""

    def observe(self, batch: Batch, own: list[Chunk], states: Tensor, drawn: Tensor) -> None:
        """After it has: its output for each row, and its token for each of `batch.drawn_rows`."""

    def warm_up(self) -> None:
        """Run each kernel once."""

    def _draft_chains(
        self, batch: Batch, drawings: list[Drawing], logits_at: Callable[[int, int, Tensor], Tensor]
    ) -> None:
        """`drawings` are longest first. `logits_at` gets a depth, how many of them reach it, and
        their drafts at the depth before.

        A draft is drawn with the target's own noise, which makes the two likely to agree.
        """
        drafts = batch.tokens[:0]
        for depth in range(len(drawings[0].draw.drafts)):
            drawings = [drawing for drawing in drawings if len(drawing.draw.drafts) > depth]
            logits = logits_at(depth, len(drawings), drafts[: len(drawings)])
            draws = [drawing.after(range(depth)) for drawing in drawings]
            drafts = self._sampler.choose(logits.float(), draws, batch.tokens)
            batch.tokens[batch.ints([root + 1 + depth for _, root in drawings])] = drafts


def drafting(batch: Batch, own: list[Chunk]) -> dict[Chunk, Drawing]:
    """Those of a proposer's chunks that make drafts, the longest chain first."""
    pairs = [(c, batch.drawings[c.serves]) for c in own if c.serves and c.serves.drafts]
    return dict(sorted(pairs, key=lambda pair: -len(pair[1].rows)))


class LastStates:
    """A state for each row of each slot's last draw. The next step knows which row was kept."""

    def __init__(self, like: Tensor, backend: Backend, most_drafts: int) -> None:
        self._buffer = SlotBuffer(like, backend.upload)
        self._depth = most_drafts + 1  # rows for each slot

    def keep(self, drawings: list[Drawing], states: Tensor) -> None:
        rows = [d.draw.slot * self._depth + row for d in drawings for row in range(len(d.rows))]
        self._buffer.write(rows, states)

    def recall(self, drawings: list[Drawing]) -> Tensor:
        return self._buffer.read([d.slot * self._depth + d.previous_row for d, _ in drawings])
