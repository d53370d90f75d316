"""The target's chunks of one step, laid end to end, whatever each of them is for."""

from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from torch import Tensor

from workers.backends.attention import Upload
from workers.core.scheduler.step import NO_DRAFTS, Chunk, SampleRequest
from workers.runner.indices import upload_ints
from workers.runner.slots import SlotBuffer


class Drawing(NamedTuple):
    """A chunk that ends in a draw. Its drafts are in the rows after `root`."""

    draw: SampleRequest
    root: int

    @property
    def rows(self) -> range:
        return range(self.root, self.root + 1 + len(self.draw.drafts))

    def after(self, nodes: list[int] | range) -> SampleRequest:
        """The draw that would follow this path of drafts."""
        return self.draw.ahead(len(nodes), tuple(self.root + 1 + node for node in nodes))


class Batch:
    """What only drafts, beams or scores need is worked out when they ask."""

    def __init__(self, chunks: list[Chunk], last_drawn: SlotBuffer, upload: Upload) -> None:
        self.chunks = chunks
        self.draws: list[SampleRequest] = []
        self.drawn_rows: list[int] = []  # of each draw, and then of its drafts
        self.others: list[Chunk] = []  # that have no draw
        self._last_drawn, self._upload = last_drawn, upload
        known: list[int] = []
        carried_rows, carried_slots = [], []
        for chunk in chunks:
            row, draw = len(known), chunk.reading
            known += chunk.tokens
            end = row + chunk.end - chunk.start
            if len(known) < end:
                known += [0] * (end - len(known))
            if not isinstance(draw, SampleRequest):
                self.others.append(chunk)
                continue
            self.draws.append(draw)
            if draw.drafts is not NO_DRAFTS:
                self.drawn_rows += range(end - 1 - len(draw.drafts), end - 1)
            self.drawn_rows.append(end - 1)
            if not chunk.tokens:
                draw.unseen = (row,)
                carried_rows.append(row)
                carried_slots.append(draw.slot)
        self.tokens = self.ints(known)  # a proposer fills in its drafts
        if carried_rows:
            self.tokens[self.ints(carried_rows)] = last_drawn.read(carried_slots)

    @property
    def has_drafts(self) -> bool:
        return len(self.drawn_rows) > len(self.draws)

    @cached_property
    def rows(self) -> dict[Chunk, range]:
        bounds = accumulate((chunk.end - chunk.start for chunk in self.chunks), initial=0)
        return {c: range(*span) for c, span in zip(self.chunks, pairwise(bounds), strict=True)}

    @cached_property
    def drawings(self) -> dict[Chunk, Drawing]:
        return {
            chunk: Drawing(draw, rows[-1] - len(draw.drafts))
            for chunk, rows in self.rows.items()
            if isinstance(draw := chunk.reading, SampleRequest)
        }

    def keep(self, drawn: Tensor) -> None:
        """The next step may be launched before these reach the host."""
        if self.has_drafts:
            roots = accumulate((1 + len(draw.drafts) for draw in self.draws), initial=0)
            drawn = drawn[self.ints([*roots][:-1])]
        self._last_drawn.write([draw.slot for draw in self.draws], drawn)

    def ints(self, values: list[int]) -> Tensor:
        return upload_ints(self._upload, values)
