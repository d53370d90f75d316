"""A forward pass as calls that C can repeat: the CPU's form of a CUDA graph."""

from ctypes import c_int64
from dataclasses import dataclass, field

from torch import Tensor

from workers.backends.cpu.native.library import Library
from workers.backends.spans import positions_of
from workers.core.scheduler.step import Chunk

WORTH_SKIPPING = 32  # rows; each gap means reading the last weights once more


@dataclass
class Recording:
    """It serves any number of rows up to that of its buffers."""

    tokens: Tensor
    positions: Tensor
    result: Tensor = field(init=False)
    calls: bytes = b""
    last_attention: int = 0  # where it ends in `calls`. After it, no row depends on another.
    buffers: list[Tensor] = field(default_factory=list)  # that the calls point to

    def replay(
        self, library: Library, chunks: list[Chunk], tokens: Tensor, progress: c_int64
    ) -> Tensor:
        rows, calls = len(tokens), self.calls
        self.tokens[:rows] = tokens
        self.positions.numpy()[:rows] = positions_of(chunks)
        wanted = _wanted_rows(chunks)
        if wanted == [range(rows)]:
            library.run(calls, range(rows), progress)
        else:
            library.run(calls[: self.last_attention], range(rows), progress)
            for part in wanted:
                library.run(calls[self.last_attention :], part)
        return self.result[:rows]


def _wanted_rows(chunks: list[Chunk]) -> list[range]:
    parts, first, row = [], 0, 0
    for chunk in chunks:
        if chunk.unread >= WORTH_SKIPPING:
            parts.append(range(first, row))
            first = row + chunk.unread
        row += chunk.end - chunk.start
    return [part for part in (*parts, range(first, row)) if part]
