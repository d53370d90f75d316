"""What the rest of a worker knows of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workers.backends.attention import ForwardBatch
from workers.backends.base import Forward
from workers.models.weights.reader import WeightReader

# Is shown each layer's index and the residual stream entering it, which the layer then overwrites.
LayerHook = Callable[[int, Tensor], None]
Embed = Callable[[Tensor], Tensor]


class LayerWeights(NamedTuple):
    """About how many elements the layers' matrices have on one rank."""

    linear: int
    experts: int


class Model(ABC):
    """A forward pass. `config` is its `ModelConfig`.

    It holds one rank's slice. All ranks make the same calls, and each gets the whole result.
    """

    hidden_size: int

    @staticmethod
    @abstractmethod
    def layer_weights(config: Any, tp_size: int) -> LayerWeights: ...

    @abstractmethod
    def __init__(self, config: Any, weights: WeightReader, context: int) -> None: ...

    @property
    @abstractmethod
    def identity(self) -> dict[str, str]:
        """The settings, besides weights and shapes, that decide the values of K and V."""

    @abstractmethod
    def embed(self, tokens: Tensor) -> Tensor: ...

    @abstractmethod
    def forward(
        self, tokens: Tensor, batch: ForwardBatch, watch: LayerHook | None = None
    ) -> Tensor:
        """The final hidden state of every token. It never waits for the device."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...

    def tapped(self, layers: tuple[int, ...]) -> Forward:
        """`forward`, with the residual stream entering each of `layers` appended to each row."""

        def forward(tokens: Tensor, batch: ForwardBatch) -> Tensor:
            streams = {}

            def keep(layer: int, stream: Tensor) -> None:
                if layer in layers:
                    streams[layer] = stream.clone()

            hidden = self.forward(tokens, batch, keep)
            return torch.cat([hidden, *(streams[layer] for layer in layers)], dim=1)

        return forward if layers else self.forward
