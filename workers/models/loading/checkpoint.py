"""Where weights come from: a checkpoint's files, or a seed."""

import sys
import time
import zlib

import torch
from torch import Tensor

from workers.backends.base import Backend
from workers.backends.collective import SINGLE_RANK_GROUP, TensorParallelGroup
from workers.backends.fp8 import FP8
from workers.config.errors import StartupError
from workers.models.loading.tensor_files import LazyTensors
from workers.models.quantization.compressed_tensors import Quantization
from workers.models.weights.reader import WeightReader

PROGRESS_EVERY_S = 5.0
RANDOM_SCALE = 0.02


class CheckpointReader(WeightReader):
    def __init__(
        self,
        stored: LazyTensors,
        backend: Backend,
        ranks: TensorParallelGroup = SINGLE_RANK_GROUP,
        quantization: Quantization | None = None,
    ) -> None:
        super().__init__(backend, ranks, quantization)
        self._stored = stored
        self._unread = set(stored)
        self._reported_s = time.monotonic()

    def has(self, name: str) -> bool:
        return name in self._stored

    def finish(self) -> None:
        if self._unread:
            others = len(self._unread) - 1
            more = f", and {others} more," if others else ""
            raise StartupError(f"tensor {min(self._unread)}{more} has no place in this config")

    def _is_fp8(self, module: str) -> bool:
        return self.has(f"{module}.weight_scale")

    def _read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if name not in self._stored:
            raise StartupError(f"the checkpoint has no tensor {name}")
        self._unread.discard(name)
        self._report()
        tensor = self._stored[name]()
        is_plain = tensor.is_floating_point() and tensor.itemsize > 1
        if dtype.is_floating_point and not (tensor.dtype == FP8 if dtype == FP8 else is_plain):
            raise StartupError(
                f"tensor {name} is {tensor.dtype}, which does not suit its scales, or the"
                " quantization_config or its absence"
            )
        # A scale for the whole matrix serves as that of each row.
        is_one_scale = name.endswith("_scale") and tensor.numel() == 1
        return tensor.reshape(()).expand(shape) if is_one_scale else tensor

    def _report(self) -> None:
        if not self.ranks.rank and time.monotonic() >= self._reported_s + PROGRESS_EVERY_S:
            self._reported_s = time.monotonic()
            done, total = len(self._stored) - len(self._unread), len(self._stored)
            print(f"Loading weights: {done} of {total} tensors", file=sys.stderr, flush=True)


class RandomWeights(WeightReader):
    """Seeded by name, so that every worker builds the same model at any width."""

    def __init__(
        self,
        stored_as: torch.dtype,
        backend: Backend,
        ranks: TensorParallelGroup = SINGLE_RANK_GROUP,
        quantization: Quantization | None = None,
    ) -> None:
        super().__init__(backend, ranks, quantization)
        self._stored_as = stored_as

    def has(self, name: str) -> bool:
        return False

    def finish(self) -> None:
        pass

    def _is_fp8(self, module: str) -> bool:
        return self._quantization is not None and self._quantization.covers(module)

    def _read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if not dtype.is_floating_point:
            return torch.zeros(shape, dtype=dtype)
        if name.endswith("_scale"):
            return torch.full(shape, RANDOM_SCALE)
        device = self.backend.device
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(shape, generator=generator, device=device)
        if dtype == FP8:
            return values.to(FP8)
        is_norm_gain = len(shape) == 1 and name.endswith("weight")
        return values.mul_(RANDOM_SCALE).add_(float(is_norm_gain)).to(self._stored_as)
