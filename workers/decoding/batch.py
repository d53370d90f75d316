"""The target's chunks of one step, laid end to end, whatever each of them is for."""

from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from workers.backends.attention import Upload
from workers.decoding.indices import upload_ints
from workers.decoding.slots import SlotBuffer
from workers.scheduling.step import Chunk, Draw


class Drawing(NamedTuple):
    """A chunk that ends in a draw. Its drafts are in the rows after `root`."""

    draw: Draw
    root: int

    @property
    def rows(self) -> range:
        return range(self.root, self.root + 1 + len(self.draw.drafts))

    def after(self, nodes: list[int] | range) -> Draw:
        """The draw that would follow this path of drafts."""
        return self.draw.ahead(len(nodes), tuple(self.root + 1 + node for node in nodes))


class Batch:
    def __init__(self, chunks: list[Chunk], last_drawn: SlotBuffer, upload: Upload) -> None:
        self.chunks = chunks
        self.rows: dict[Chunk, range] = {}
        self.drawings: dict[Chunk, Drawing] = {}
        self._last_drawn, self._upload = last_drawn, upload
        known: list[int] = []
        carried: list[Drawing] = []
        for chunk in chunks:
            self.rows[chunk] = rows = range(len(known), len(known) + chunk.end - chunk.start)
            known += chunk.tokens + [0] * (len(rows) - len(chunk.tokens))
            if isinstance(draw := chunk.reading, Draw):
                self.drawings[chunk] = drawing = Drawing(draw, rows[-1] - len(draw.drafts))
                if not chunk.tokens:
                    draw.unseen = (drawing.root,)
                    carried.append(drawing)
        self.tokens = self.ints(known)  # a proposer fills in its drafts
        if carried:
            places = [(draw.slot, 0) for draw, _ in carried]
            self.tokens[self.ints([root for _, root in carried])] = last_drawn.read(places)
        self.drawn_rows = [row for drawing in self.drawings.values() for row in drawing.rows]

    def keep(self, drawn: Tensor) -> None:
        """The next step may be launched before these reach the host."""
        drawings = self.drawings.values()
        if len(drawn) > len(drawings):
            roots = accumulate((len(drawing.rows) for drawing in drawings), initial=0)
            drawn = drawn[self.ints([*roots][:-1])]
        self._last_drawn.write([(draw.slot, 0) for draw, _ in drawings], drawn)

    def ints(self, values: list[int]) -> Tensor:
        return upload_ints(self._upload, values)
