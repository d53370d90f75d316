"""What the ranks of a worker compute together. Each must make the same calls in the same order."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

# One rank may take far longer than another to load. A lost or frozen one is noticed in other ways.
TIMEOUT = timedelta(hours=2)


class Ranks:
    """One rank's view of them all. On a GPU no method waits, and a CUDA graph can capture each."""

    def __init__(self, rank: int = 0, width: int = 1, group: Any = None) -> None:
        self.rank, self.width, self._group = rank, width, group

    def part(self, size: int, unit: int = 1) -> range:
        """This rank's share, in whole units. The last shares may be short, or empty."""
        each = -(-size // (unit * self.width)) * unit
        return range(min(size, self.rank * each), min(size, (self.rank + 1) * each))

    def sum(self, x: Tensor) -> Tensor:
        """In place."""
        if self.width > 1:
            assert x.is_contiguous()
            self._group.allreduce([x]).wait()
        return x

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, joined along the last dimension. All must have one shape."""
        if self.width == 1:
            return x
        parts = [*x.new_empty(self.width, *x.shape)]
        self._group.allgather([parts], [x.contiguous()]).wait()
        return torch.cat(parts, dim=-1)

    def broadcast(self, x: Tensor) -> None:
        """The leader's `x` overwrites the others'."""
        self._group.broadcast([x]).wait()


ALONE = Ranks()


def join(folder: Path, rank: int, width: int, device: torch.device) -> Ranks:
    """Waits for the others. They share a machine, so nothing listens beyond loopback."""
    library: Any = distributed
    store = library.FileStore(str(folder / "store"), width)
    store.set_timeout(TIMEOUT)
    if device.type == "cuda":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        options = library.ProcessGroupNCCL.Options()
        options._timeout = TIMEOUT
        return Ranks(rank, width, library.ProcessGroupNCCL(store, rank, width, options))
    options = library.ProcessGroupGloo._Options()
    options._timeout = TIMEOUT
    options._devices = [library.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    return Ranks(rank, width, library.ProcessGroupGloo(store, rank, width, options))
