"""Runs each kernel as it is called, or records a forward pass so that C can repeat it.

This is the CPU's form of a CUDA graph. One recording serves any number of rows up to its own.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from workers.backends.attention import Attend
from workers.backends.base import Forward
from workers.backends.native.library import Library
from workers.backends.spans import positions_of
from workers.scheduling.step import Chunk

WORTH_SKIPPING = 32  # rows; each gap means reading the last weights once more


class NotRecordable(Exception):
    """The forward pass has work for PyTorch, which a recording would leave out."""


@dataclass
class Recording:
    tokens: Tensor
    positions: Tensor
    result: Tensor = field(init=False)
    calls: bytes = b""
    last_attention: int = 0  # where it ends in `calls`. After it, no row depends on another.
    buffers: list[Tensor] = field(default_factory=list)  # that the calls point to

    def replay(self, library: Library, chunks: list[Chunk], tokens: Tensor) -> Tensor:
        rows, calls = len(tokens), self.calls
        self.tokens[:rows] = tokens
        self.positions.numpy()[:rows] = positions_of(chunks)
        wanted = _wanted_rows(chunks)
        if wanted == [range(rows)]:
            library.run(calls, range(rows))
        else:
            library.run(calls[: self.last_attention], range(rows))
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


class Launcher:
    def __init__(self, library: Library, dtype: torch.dtype) -> None:
        self.library = library
        self._dtype = dtype
        self._recording: Recording | None = None
        self._spare: dict[int, list[Tensor]] = {}

    def launch(self, call: bytes, rows: int) -> None:
        if self._recording:
            self._recording.calls += call
        else:
            self.library.run(call, range(rows))

    def empty(self, rows: int, width: int) -> Tensor:
        """A recording reuses each buffer once the pass has dropped it, so that few are in cache."""
        if not self._recording:
            return torch.empty(rows, width, dtype=self._dtype)
        spare = self._spare[width]
        if not spare:
            spare.append(torch.empty(rows, width, dtype=self._dtype))
            self._recording.buffers.append(spare[0])
        buffer = spare.pop()
        lent = buffer.detach()
        weakref.finalize(lent, spare.append, buffer)
        return lent

    def record(self, forward: Forward, attend: Attend, rows: int) -> Recording:
        """Nothing is computed."""
        recording = Recording(*torch.zeros(2, rows, dtype=torch.int64))

        def attend_and_mark(layer: int, qkv: Tensor) -> Tensor:
            out = attend(layer, qkv)
            recording.last_attention = len(recording.calls)
            return out

        self._recording, self._spare = recording, defaultdict(list)
        try:
            with _OnlyKernels():
                recording.result = forward(recording.tokens, recording.positions, attend_and_mark)
        finally:
            self._recording, self._spare = None, {}
        return recording


class _OnlyKernels(TorchFunctionMode):
    # These compute nothing, as every tensor of a recording is contiguous.
    HARMLESS = torch.empty, Tensor.detach, Tensor.data_ptr, Tensor.__len__, Tensor.contiguous

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in self.HARMLESS:
            raise NotRecordable(func)
        return func(*args, **kwargs or {})
