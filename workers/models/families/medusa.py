"""Medusa: heads that each guess one later token from the target's final hidden state."""

from itertools import count
from typing import Any

from torch import Tensor
from torch.nn import functional

from workers.config.errors import StartupError
from workers.models.layers.loader import LayerLoader


class MedusaConfig:
    """The number of Medusa heads, and of residual blocks in each."""

    def __init__(self, written: dict[str, Any]) -> None:
        self.heads: int = written["medusa_num_heads"]
        self.layers: int = written.get("medusa_num_layers", 1)
        for name, value, least in (("heads", self.heads, 1), ("layers", self.layers, 0)):
            if not isinstance(value, int) or value < least:
                raise StartupError(f"medusa_num_{name} cannot be {value!r}")

    def projection(self, head: int) -> str:
        """The name of a head's last layer, which gives its logits."""
        return f"{head}.{self.layers}"


class Medusa:
    """Medusa heads, whole on one rank. They keep no KV."""

    FILES = "medusa_lm_head.safetensors", "medusa_lm_head.pt"

    def __init__(
        self, config: MedusaConfig, loader: LayerLoader, hidden_size: int, vocab_size: int
    ) -> None:
        # Published configs say two heads where the checkpoint has five.
        stored = next(h for h in count() if not loader.reader.has(f"{config.projection(h)}.weight"))
        self.heads = max(stored, config.heads)
        self._blocks = [
            [
                loader.linear({f"{h}.{i}.linear": hidden_size}, hidden_size, bias=True)
                for i in range(config.layers)
            ]
            for h in range(self.heads)
        ]
        self._projections = [
            loader.linear({config.projection(h): vocab_size}, hidden_size, bias=False)
            for h in range(self.heads)
        ]

    def logits(self, hidden: Tensor, head: int) -> Tensor:
        """Predict the token at t + 1 + `head`, from the hidden state that gave the token at t."""
        hidden = hidden.contiguous()
        for block in self._blocks[head]:
            hidden = hidden + functional.silu(block(hidden))
        return self._projections[head](hidden)
