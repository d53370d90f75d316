"""A decoder layer: a mixer and a feed-forward, with the norms around them."""

from dataclasses import dataclass

from torch import Tensor

from workers.backends.attention import ForwardBatch
from workers.models.layers.base import FeedForwardSpec, MixerSpec
from workers.models.layers.loader import LayerLoader
from workers.models.layers.norm import RMSNormSpec
from workers.models.layers.rope import Rotations
from workers.models.quantization.base import BytesPerWeight


@dataclass(frozen=True)
class LayerSpec:
    """The parts of a `DecoderLayer`."""

    mixer: MixerSpec
    feed_forward: FeedForwardSpec
    norm: RMSNormSpec

    def load(self, loader: LayerLoader, prefix: str, index: int) -> "DecoderLayer":
        return DecoderLayer(self, loader, prefix, index)

    def weight_bytes(self, sizes: BytesPerWeight, tp_size: int) -> float:
        mixer_bytes = self.mixer.weight_bytes(sizes, tp_size)
        return mixer_bytes + self.feed_forward.weight_bytes(sizes, tp_size)


class DecoderLayer:
    """One rank's shard of a layer that has a norm before each of its two parts.

    Each addition to the residual stream is fused with the next norm. So the caller applies
    `input_norm` to the previous layer's result, and this layer's result is not yet added.
    """

    def __init__(self, spec: LayerSpec, loader: LayerLoader, prefix: str, index: int) -> None:
        self.input_norm = spec.norm.load(loader, f"{prefix}.input_layernorm")
        self._mixer = spec.mixer.load(loader, prefix, index)
        self._post_mixer_norm = spec.norm.load(loader, f"{prefix}.post_attention_layernorm")
        self._feed_forward = spec.feed_forward.load(loader, prefix)

    def forward(
        self, x: Tensor, residual: Tensor, batch: ForwardBatch, rotations: Rotations
    ) -> Tensor:
        """Add the mixer's result to `residual` in place, and return the feed-forward's."""
        x = self._mixer.forward(x, batch, rotations)
        x = self._post_mixer_norm.add_and_normalize(x, residual)
        return self._feed_forward.forward(x, batch)
