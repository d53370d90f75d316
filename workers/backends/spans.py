"""Where each chunk's tokens lie among those of a step, and at what positions."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from workers.backends.multi_arange import multi_arange
from workers.core.scheduler.step import Chunk


class Span(NamedTuple):
    row: int  # of the chunk's first token, among those of the step
    chunk: Chunk
    # In place of causal attention: [token, key] for the chunk's last keys. All see earlier ones.
    sees: NDArray[np.bool_] | None = None

    @property
    def tokens(self) -> int:
        return self.chunk.end - self.chunk.start

    def part(self, start: int, end: int, block_size: int) -> "Span":
        return Span(self.row + start - self.chunk.start, self.chunk.part(start, end, block_size))


def spans_of(chunks: list[Chunk]) -> list[Span]:
    rows = accumulate((chunk.end - chunk.start for chunk in chunks), initial=0)
    return list(map(Span, rows, chunks))


def only_decodes(chunks: list[Chunk]) -> bool:
    """Such a step is planned faster by Python than by a dozen calls of PyTorch."""
    return all(chunk.end - chunk.start == 1 for chunk in chunks)


def host_ranges(bounds: list[tuple[int, int]]) -> NDArray[np.int64]:
    starts, ends = map(torch.from_numpy, np.array(bounds, np.int64).T)
    return multi_arange(starts, ends).numpy()


def positions_of(chunks: list[Chunk]) -> NDArray[np.int64]:
    if only_decodes(chunks):
        return np.array([chunk.start for chunk in chunks], np.int64)
    positions, row = host_ranges([(chunk.start, chunk.end) for chunk in chunks]), 0
    for chunk in chunks:
        row += chunk.end - chunk.start
        if tree := chunk.tree:
            positions[row - len(tree) : row] = np.add(tree.depths, chunk.end - len(tree) - 1)
    return positions
