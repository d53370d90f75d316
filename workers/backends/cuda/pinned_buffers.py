"""Pinned host buffers for copies that PyTorch does not make, and so cannot keep track of."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class PinnedBuffers:
    """A pool that never waits for the device: it grows to the most copies that are ever queued."""

    def __init__(self) -> None:
        self._returned: deque[tuple[Tensor, torch.cuda.Event]] = deque()  # the oldest first

    @contextmanager
    def borrow(self, size: int) -> Iterator[Tensor]:
        """Bytes to fill, and to start a copy from on the current stream. `size` must not change."""
        if self._returned and self._returned[0][1].query():
            buffer, copied = self._returned.popleft()
        else:
            buffer = torch.empty(size, dtype=torch.uint8, pin_memory=True)
            copied = torch.cuda.Event()
        yield buffer
        copied.record()
        self._returned.append((buffer, copied))
