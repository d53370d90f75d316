"""A forward pass as calls that C can repeat: the CPU's form of a CUDA graph."""

from ctypes import c_int64
from dataclasses import dataclass, field

from torch import Tensor

from workers.backends.cpu.native.library import Library
from workers.core.scheduler.batch import Batch

WORTH_SKIPPING = 32  # rows; each gap means reading the last weights once more


@dataclass
class Recording:
    """The kernel calls of one forward pass, for any number of rows up to that of its buffers."""

    tokens: Tensor
    positions: Tensor
    result: Tensor = field(init=False)
    calls: bytes = b""
    last_attention: int = 0  # where it ends in `calls`. After it, no row depends on another.
    buffers: list[Tensor] = field(default_factory=list)  # that the calls point to

    def replay(self, library: Library, batch: Batch, tokens: Tensor, progress: c_int64) -> Tensor:
        rows, calls = len(tokens), self.calls
        self.tokens[:rows] = tokens
        self.positions.numpy()[:rows] = batch.positions()
        wanted = _wanted_rows(batch)
        if wanted == [range(rows)]:
            library.run(calls, range(rows), progress)
        else:
            library.run(calls[: self.last_attention], range(rows), progress)
            for part in wanted:
                library.run(calls[self.last_attention :], part)
        return self.result[:rows]


def _wanted_rows(batch: Batch) -> list[range]:
    parts, first = [], 0
    if batch.unread is not None:
        for chunk in (batch.unread >= WORTH_SKIPPING).nonzero()[0].tolist():
            parts.append(range(first, row := batch.row_starts.item(chunk)))
            first = row + batch.unread.item(chunk)
    return [part for part in (*parts, range(first, batch.num_rows)) if part]
