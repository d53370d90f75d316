"""What the rest of a worker knows of a model."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from workers.backends.attention import Attend, AttentionShape
from workers.backends.base import Backend
from workers.models.weights import Weights


class Model(ABC):
    """A family. `config` is its `transformers` config."""

    @staticmethod
    @abstractmethod
    def attention_shape(config: Any) -> AttentionShape:
        """Raises `StartupError` for an option that the forward pass would ignore."""

    @abstractmethod
    def __init__(self, config: Any, weights: Weights, backend: Backend, context: int) -> None: ...

    @property
    @abstractmethod
    def identity(self) -> dict[str, str]:
        """The settings, besides weights and shapes, that decide the values of K and V."""

    @abstractmethod
    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The final hidden state of every token. It never waits for the device."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...
