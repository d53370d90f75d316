"""Reading one rank's shards of tensors by name."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from workers.backends.base import Backend
from workers.backends.collective import TensorParallelGroup
from workers.config.errors import StartupError
from workers.models.weights.checksum import Checksum
from workers.models.weights.shards import Dimension, Shard, as_shard


class WeightReader(ABC):
    """Copies this rank's shard of each tensor to the device, and checksums what it has read.

    A subclass supplies the full tensors, from a checkpoint or from a seed.
    """

    def __init__(self, backend: Backend, ranks: TensorParallelGroup) -> None:
        self.backend, self.ranks = backend, ranks
        self._checksum = Checksum()

    def tensor(self, name: str, *shape: Dimension, dtype: torch.dtype | None = None) -> Tensor:
        """Read a tensor, by default in the back end's dtype."""
        dtype = dtype or self.backend.dtype
        return self._copy_shard(name, self._read(name, _full_shape(shape), dtype), shape, dtype)

    def scales(self, name: str, *shape: Dimension) -> Tensor:
        """Read quantization scales, in float32. A single stored scale fills the whole shape."""
        full = self._read_scales(name, _full_shape(shape))
        return self._copy_shard(name, full, shape, torch.float32)

    def integers(self, name: str, *shape: int) -> Tensor:
        """Read a table of integers to the host. It is left out of the fingerprint."""
        full = self._read(name, shape, torch.int64)
        _check_shape(name, full, shape)
        return full.to("cpu", torch.int64, copy=True)

    def fingerprint(self) -> str:
        """Digest every element that any rank has read so far. All ranks must call this together."""
        return self._checksum.digest(self.ranks, self.backend.device)

    @abstractmethod
    def has(self, name: str, if_random: bool = False) -> bool:
        """Whether an optional tensor is stored. Random weights answer with `if_random`."""

    @abstractmethod
    def finish(self) -> None:
        """Raise `StartupError` if a stored tensor was never read."""

    @abstractmethod
    def _read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return the full tensor, fit to become `dtype`. A file is read only where it is copied."""

    @abstractmethod
    def _read_scales(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Return the full tensor of scales."""

    def _copy_shard(
        self, name: str, full: Tensor, shape: tuple[Dimension, ...], dtype: torch.dtype
    ) -> Tensor:
        _check_shape(name, full, _full_shape(shape))
        shards = [as_shard(dimension) for dimension in shape]
        # Always a copy, so that nothing stays mapped to a file that may change.
        padded = torch.zeros(
            [shard.padded_size for shard in shards], dtype=dtype, device=self.backend.device
        )
        part = padded[tuple(slice(len(shard.indices)) for shard in shards)]
        part.copy_(full[tuple(slice(shard.indices.start, shard.indices.stop) for shard in shards)])
        # An element that several ranks hold counts once, on the first of them.
        if not self.ranks.rank or any(isinstance(d, Shard) and not d.is_replica for d in shape):
            self._checksum.add(name, part, shards)
        return padded


def _full_shape(shape: tuple[Dimension, ...]) -> tuple[int, ...]:
    return tuple(as_shard(dimension).full_size for dimension in shape)


def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise StartupError(f"tensor {name} is {tuple(tensor.shape)}; the config says {shape}")
