"""What the ranks of a worker compute together. Each must make the same calls in the same order."""

import os
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import FileStore

from workers.config.settings import RankInfo

# One rank may take far longer than another to load. A lost or frozen one is noticed in other ways.
TIMEOUT = timedelta(hours=2)


class TensorParallelGroup:
    """One rank's view of them all. On a GPU only `least` waits, so a graph can capture the rest."""

    def __init__(
        self, rank: int = 0, tp_size: int = 1, group: Any = None, device: torch.device | None = None
    ) -> None:
        self.rank, self.tp_size, self._group, self.device = rank, tp_size, group, device

    def part(self, size: int, unit: int = 1) -> range:
        """This rank's share, in whole units. The last shares may be short, or empty."""
        each = -(-size // (unit * self.tp_size)) * unit
        return range(min(size, self.rank * each), min(size, (self.rank + 1) * each))

    def sum(self, x: Tensor) -> Tensor:
        """In place."""
        if self.tp_size > 1:
            assert x.is_contiguous()
            self._group.allreduce([x]).wait()
        return x

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, joined along the last dimension. All must have one shape."""
        if self.tp_size == 1:
            return x
        parts = [*x.new_empty(self.tp_size, *x.shape)]
        self._group.allgather([parts], [x.contiguous()]).wait()
        return torch.cat(parts, dim=-1)

    def least(self, value: int) -> int:
        """It waits for every rank."""
        return int(self.gather(torch.tensor([value], device=self.device)).min())

    def broadcast(self, x: Tensor) -> None:
        """The leader's `x` overwrites the others'."""
        self._group.broadcast([x]).wait()


SINGLE_RANK_GROUP = TensorParallelGroup()


def join(rank_info: RankInfo, device: torch.device) -> TensorParallelGroup:
    """Waits for the others. They share a machine, so nothing listens beyond loopback."""
    if rank_info.tp_size == 1:
        return SINGLE_RANK_GROUP
    group = nccl_group(rank_info) if device.type == "cuda" else gloo_group(rank_info)
    return TensorParallelGroup(rank_info.rank, rank_info.tp_size, group, device)


# Groups of our own, and not the process's default one, so that one process can hold several.
def nccl_group(rank_info: RankInfo) -> Any:
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    # Where NVLink SHARP cannot bind its memory, as in many containers, NCCL 2.29 fails at start.
    os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
    nccl: Any = distributed.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = TIMEOUT
    return nccl(_store(rank_info), rank_info.rank, rank_info.tp_size, options)


def gloo_group(rank_info: RankInfo) -> Any:
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._timeout, options._devices = TIMEOUT, [gloo.create_device(hostname="127.0.0.1")]
    return gloo(_store(rank_info), rank_info.rank, rank_info.tp_size, options)


def _store(rank_info: RankInfo) -> FileStore:
    store = FileStore(str(rank_info.folder / "store"), rank_info.tp_size)
    store.set_timeout(TIMEOUT)
    return store
