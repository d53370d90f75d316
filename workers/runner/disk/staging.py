"""The buffers through which blocks pass between the device and the disk.

They hold whole blocks, in memory that all of a worker's ranks map. So each rank copies its own
heads, only the first uses the disk, and workers with any number of ranks share the same files.
The disk touches nothing else, so one that hangs holds no block.
"""

import mmap
import os

import numpy as np
import torch
from torch import Tensor

from kvtransfer.layout import Layout, PoolId, Slices
from workers.backends.base import Backend
from workers.core.cache.disk_tier import STAGED_BATCHES


class Staging:
    """One rank's mapping. The first rank makes the memory, and gives the others its `file`."""

    def __init__(
        self, backend: Backend, layout: Layout, batch_blocks: dict[PoolId, int], file: int | None
    ) -> None:
        block_bytes = layout.block_bytes()
        shapes = {pool: (STAGED_BATCHES * n, block_bytes[pool]) for pool, n in batch_blocks.items()}
        # Whole pages, so that every pool's elements are aligned.
        sizes = [-(-rows * size // mmap.PAGESIZE) * mmap.PAGESIZE for rows, size in shapes.values()]
        self.file = os.memfd_create("baton-staging") if file is None else file
        os.ftruncate(self.file, sum(sizes))
        memory = np.frombuffer(mmap.mmap(self.file, sum(sizes)), np.uint8)
        backend.lock_pages(memory)
        self.blocks = {
            pool: part[: rows * size].reshape(rows, size)
            for (pool, (rows, size)), part in zip(
                shapes.items(), np.split(memory, np.cumsum(sizes)[:-1]), strict=True
            )
        }

    def parts(self, device: dict[PoolId, Tensor], slices: Slices) -> dict[PoolId, Tensor]:
        """A rank's own part of each buffer, in the form of its pool on the device."""
        parts = {}
        for pool, blocks in self.blocks.items():
            part = torch.from_numpy(blocks)[:, slices[pool].start : slices[pool].end]
            parts[pool] = part.view(device[pool].dtype).view(len(blocks), *device[pool].shape[1:])
        return parts

    def close(self) -> None:
        """Close the file. The memory stays for as long as anything uses it."""
        os.close(self.file)
