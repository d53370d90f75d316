"""Tensors by name, from a checkpoint or from a seed."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from hashlib import sha256

import torch
from torch import Tensor

from workers.backends.base import Backend, Linear
from workers.errors import StartupError
from workers.models.stored import Stored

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
        tensor = self._checked(name, shape)
        # A copy, so that nothing stays mapped to a file that may change.
        tensor = tensor.to(self._backend.device, self._backend.dtype, copy=True)
        # Summing each row's bits runs at memory speed, where hashing them would take minutes.
        row_sums = tensor.view(torch.int16).sum(-1, dtype=torch.int16)
        self._digest.update(row_sums.cpu().numpy().tobytes())
        return tensor

    def integers(self, name: str, *shape: int) -> Tensor:
        """On the host, and no part of the fingerprint."""
        return self._checked(name, shape).to("cpu", torch.int64, copy=True)

    def linear(self, outputs: dict[str, int], inputs: int, bias: bool) -> Linear:
        """One layer in place of several with the same input, their outputs side by side."""
        return self._backend.linear(*self._joined(outputs, inputs, bias))

    def gated_linear(self, gate: str, up: str, outputs: int, inputs: int, bias: bool) -> Linear:
        return self._backend.gated_linear(*self._joined({gate: outputs, up: outputs}, inputs, bias))

    def embedding_and_head(
        self, name: str, vocab_size: int, width: int, tied: bool
    ) -> tuple[Callable[[Tensor], Tensor], Linear]:
        embedding = self._backend.embedding(self.tensor(f"{name}.weight", vocab_size, width))
        # `transformers` prefers a head in the checkpoint to a config that says it is tied.
        if tied and not self.has("lm_head.weight"):
            return embedding.look_up, embedding.as_linear()
        return embedding.look_up, self.linear({"lm_head": vocab_size}, width, bias=False)

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether a tensor that is optional is there."""

    @abstractmethod
    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...

    def _joined(
        self, outputs: dict[str, int], inputs: int, bias: bool
    ) -> tuple[Tensor, Tensor | None]:
        weights = [self.tensor(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = [self.tensor(f"{name}.bias", size) for name, size in outputs.items() if bias]
        return torch.cat(weights), torch.cat(biases) if bias else None

    def _checked(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._read(name, shape)
        if tensor.shape != shape:
            raise StartupError(f"tensor {name} is {tuple(tensor.shape)}; the config says {shape}")
        return tensor


class Checkpoint(Weights):
    def __init__(self, stored: Stored, backend: Backend) -> None:
        super().__init__(backend)
        self._stored = stored
        self.unread = set(stored)

    def has(self, name: str) -> bool:
        return name in self._stored

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._stored:
            raise StartupError(f"the checkpoint has no tensor {name}")
        self.unread.discard(name)
        return self._stored[name]()


class RandomWeights(Weights):
    """Seeded by name, so that every worker builds the same model."""

    def __init__(self, stored_as: torch.dtype, backend: Backend) -> None:
        super().__init__(backend)
        self._stored_as = stored_as

    def has(self, name: str) -> bool:
        return False

    def integers(self, name: str, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int64)

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        device = self._backend.device
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(shape, generator=generator, device=device).mul_(RANDOM_SCALE)
        is_norm_gain = len(shape) == 1 and name.endswith("weight")
        return values.add_(float(is_norm_gain)).to(self._stored_as)
