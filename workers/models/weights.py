"""One rank's slices of tensors by name, from a checkpoint or from a seed."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from workers.backends.base import Backend, Linear
from workers.errors import StartupError
from workers.models.checksum import Checksum
from workers.models.cuts import Cut, Dimension, as_cut, vocabulary_cut
from workers.models.stored import Stored
from workers.ranks.collective import ALONE, Ranks

RANDOM_SCALE = 0.02


class Weights(ABC):
    def __init__(self, backend: Backend, ranks: Ranks) -> None:
        self.backend, self.ranks = backend, ranks
        self._checksum = Checksum()

    def fingerprint(self) -> str:
        """Of every element that any rank has loaded so far. All ranks must ask together."""
        return self._checksum.over(self.ranks, self.backend.device)

    def tensor(self, name: str, *shape: Dimension) -> Tensor:
        cuts = [as_cut(dimension) for dimension in shape]
        whole = self._checked(name, tuple(cut.size for cut in cuts))
        # A copy, so that nothing stays mapped to a file that may change.
        tensor = torch.zeros(
            [cut.length for cut in cuts], dtype=self.backend.dtype, device=self.backend.device
        )
        part = tensor[tuple(slice(len(cut.own)) for cut in cuts)]
        part.copy_(whole[tuple(slice(cut.own.start, cut.own.stop) for cut in cuts)])
        if not self.ranks.rank or any(isinstance(d, Cut) and not d.is_repeat for d in shape):
            self._checksum.add(name, part, cuts)
        return tensor

    def integers(self, name: str, *shape: int) -> Tensor:
        """On the host, and no part of the fingerprint."""
        return self._checked(name, shape).to("cpu", torch.int64, copy=True)

    def linear(self, outputs: dict[str, Dimension], inputs: int, bias: bool) -> Linear:
        """One layer in place of several with the same input, their outputs side by side."""
        return self.backend.linear(*self._joined(outputs, inputs, bias))

    def gated_linear(self, gate: str, up: str, outputs: Cut, inputs: int, bias: bool) -> Linear:
        return self.backend.gated_linear(*self._joined({gate: outputs, up: outputs}, inputs, bias))

    def summed_linear(self, name: str, outputs: int, inputs: Cut, bias: bool) -> Linear:
        """From this rank's share of the inputs to the whole result."""
        weight, biases = self._joined({name: outputs}, inputs, bias)
        ranks = self.ranks
        linear = self.backend.linear(weight, None if ranks.rank else biases)
        return linear if ranks.width == 1 else lambda x: ranks.sum(linear(x))

    def embedding_and_head(
        self, name: str, vocab_size: int, width: int, tied: bool
    ) -> tuple[Callable[[Tensor], Tensor], Linear]:
        """Each gives the whole result."""
        ranks, cut = self.ranks, vocabulary_cut(vocab_size, self.ranks)
        embedding = self.backend.embedding(self.tensor(f"{name}.weight", cut, width))
        # `transformers` prefers a head in the checkpoint to a config that says it is tied.
        if tied and not self.has("lm_head.weight"):
            head = embedding.as_linear()
        else:
            head = self.linear({"lm_head": cut}, width, bias=False)
        if ranks.width == 1:
            return embedding.look_up, head

        def look_up(tokens: Tensor) -> Tensor:
            rows = tokens - ranks.rank * cut.length
            own = rows.clamp(0, cut.length - 1)
            return ranks.sum(embedding.look_up(own).masked_fill_((own != rows)[:, None], 0))

        return look_up, lambda x: ranks.gather(head(x))[:, :vocab_size].contiguous()

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether a tensor that is optional is there."""

    @abstractmethod
    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """All of it. Of a file, only what is then copied is read."""

    def _joined(
        self, outputs: dict[str, Dimension], inputs: Dimension, bias: bool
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
    def __init__(self, stored: Stored, backend: Backend, ranks: Ranks = ALONE) -> None:
        super().__init__(backend, ranks)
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

    def __init__(self, stored_as: torch.dtype, backend: Backend, ranks: Ranks = ALONE) -> None:
        super().__init__(backend, ranks)
        self._stored_as = stored_as

    def has(self, name: str) -> bool:
        return False

    def integers(self, name: str, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int64)

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        device = self.backend.device
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(shape, generator=generator, device=device).mul_(RANDOM_SCALE)
        is_norm_gain = len(shape) == 1 and name.endswith("weight")
        return values.add_(float(is_norm_gain)).to(self._stored_as)
