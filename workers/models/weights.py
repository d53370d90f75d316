"""Tensors by name, from safetensors or from a seed."""

import json
import zlib
from abc import ABC, abstractmethod
from hashlib import sha256
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from workers.backends.base import Backend, Linear
from workers.errors import StartupError

RANDOM_SCALE = 0.02


class Weights(ABC):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._digest = sha256()

    @property
    def fingerprint(self) -> str:
        """A checksum over every element loaded so far."""
        return self._digest.hexdigest()[:16]

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self._read(name, shape)
        if tensor.shape != shape:
            raise StartupError(f"tensor {name} is {tuple(tensor.shape)}; the config says {shape}")
        # A copy, so that nothing stays mapped to a file that may change.
        tensor = tensor.to(self._backend.device, self._backend.dtype, copy=True)
        # Summing each row's bits runs at memory speed, where hashing them would take minutes.
        row_sums = tensor.view(torch.int16).sum(-1, dtype=torch.int16)
        self._digest.update(row_sums.cpu().numpy().tobytes())
        return tensor

    def linear(self, outputs: dict[str, int], inputs: int, bias: bool) -> Linear:
        """One layer in place of several with the same input, their outputs side by side."""
        weights = [self.tensor(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = [self.tensor(f"{name}.bias", size) for name, size in outputs.items() if bias]
        return self._backend.linear(torch.cat(weights), torch.cat(biases) if bias else None)

    def head(self, embedding: Tensor, tied: bool) -> Linear:
        if tied and not self._has_own_head():
            return self._backend.linear(embedding, None)
        return self.linear({"lm_head": embedding.shape[0]}, embedding.shape[1], bias=False)

    @abstractmethod
    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...

    @abstractmethod
    def _has_own_head(self) -> bool:
        """`transformers` prefers a head in the checkpoint to a config that says it is tied."""


class Checkpoint(Weights):
    def __init__(self, folder: Path, backend: Backend) -> None:
        super().__init__(backend)
        index = folder / "model.safetensors.index.json"
        try:
            shards = {"model.safetensors"}
            if index.is_file():
                shards = set(json.loads(index.read_bytes())["weight_map"].values())
            files = [safe_open(folder / shard, "pt") for shard in shards]
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise StartupError(f"cannot read the weights in {folder}: {error}") from error
        self._file_of = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._file_of:
            raise StartupError(f"the checkpoint has no tensor {name}")
        tensor: Tensor = self._file_of[name].get_tensor(name)
        return tensor

    def _has_own_head(self) -> bool:
        return "lm_head.weight" in self._file_of


class RandomWeights(Weights):
    """Seeded by name, so that every worker builds the same model."""

    def __init__(self, stored_as: torch.dtype, backend: Backend) -> None:
        super().__init__(backend)
        self._stored_as = stored_as

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        device = self._backend.device
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(shape, generator=generator, device=device).mul_(RANDOM_SCALE)
        is_norm_gain = len(shape) == 1 and name.endswith("weight")
        return values.add_(float(is_norm_gain)).to(self._stored_as)

    def _has_own_head(self) -> bool:
        return False
