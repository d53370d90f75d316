"""EAGLE-3: one Llama layer that drafts from the target's residual stream.

Its row at position i is made of the state at i and the token at i + 1, and predicts the token at
i + 2. That state is the target's, fused, or else the layer's own result at i - 1.
"""

import json

import torch
from torch import Tensor
from torch.nn import functional

from workers.backends.attention import ForwardBatch
from workers.backends.base import Backend
from workers.config.errors import StartupError
from workers.models.base import Embed
from workers.models.families.eagle_config import EagleConfig
from workers.models.layers.decoder_layer import Layer
from workers.models.layers.rope import rope_table
from workers.models.weights.reader import WeightReader


class Eagle3:
    """No method changes its arguments or waits for the device."""

    FILES = "model.safetensors", "pytorch_model.bin"

    def __init__(
        self,
        config: EagleConfig,
        weights: WeightReader,
        backend: Backend,
        embed: Embed,
        context: int,
    ) -> None:
        layer = config.layer
        self.taps = config.taps
        self.hidden: int = layer.hidden_size
        self.input_size = 2 * self.hidden
        self._config, self._backend = config, backend
        self._eps: float = layer.rms_norm_eps
        self._rope = rope_table(layer.rope(None), config.shape.head_dim, context).to(backend.device)
        self._embed = embed
        if weights.has("embed_tokens.weight") or self.hidden != config.target_width:
            embedding = weights.tensor("embed_tokens.weight", layer.vocab_size, self.hidden)
            self._embed = lambda tokens: embedding[tokens]
        self._tapped_width = len(self.taps) * config.target_width
        self._fc = weights.linear({"fc": self.hidden}, self._tapped_width, bias=False)
        name = "layers.0" if weights.has("layers.0.hidden_norm.weight") else "midlayer"
        self._layer = Layer(layer, weights, name, self.input_size)
        self._hidden_norm = weights.tensor(f"{name}.hidden_norm.weight", self.hidden)
        self._final_norm = weights.tensor("norm.weight", self.hidden)
        self._head = weights.linear({"lm_head": config.draft_vocab_size}, self.hidden, bias=False)
        self._vocabulary = _draft_vocabulary(config, weights).to(backend.device)

    @property
    def identity(self) -> dict[str, str]:
        rope = json.dumps(self._config.layer.rope(None), sort_keys=True)
        return {"rope": rope, "eps": str(self._eps), "taps": str(self.taps)}

    def fuse(self, tapped: Tensor) -> Tensor:
        """From the rows of `Model.tapped`, with or without the final hidden state in front."""
        return self._fc(tapped[:, -self._tapped_width :].contiguous())

    def inputs(self, next_tokens: Tensor, hidden: Tensor) -> Tensor:
        return torch.cat([self._embed(next_tokens), hidden], dim=1)

    def forward(self, inputs: Tensor, batch: ForwardBatch) -> Tensor:
        """The state for `logits`, and for the next draft's `inputs`."""
        backend, layer = self._backend, self._layer
        embedded, hidden = inputs.chunk(2, dim=1)
        normed = self._norm(hidden, self._hidden_norm)
        qkv = layer.qkv(
            torch.cat([self._norm(embedded, layer.attention_norm.weight), normed], dim=1)
        )
        backend.rope(self._rope, batch.positions, self._config.shape)(qkv)
        skipped = normed if self._config.norm_before_residual else hidden
        residual = skipped.clone(memory_format=torch.contiguous_format)
        x = backend.add_rms_norm(layer.out(batch.attend(0, qkv)), residual, *layer.mlp_norm)
        return residual.add_(layer.mlp(x))

    def logits(self, hidden: Tensor) -> Tensor:
        """Over the target's vocabulary, and minus infinity outside the draft's."""
        own = self._head(self._norm(hidden, self._final_norm))
        logits = own.new_full((len(own), self._config.layer.vocab_size), -torch.inf)
        return logits.index_copy_(1, self._vocabulary, own)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, self._eps)


def _draft_vocabulary(config: EagleConfig, weights: WeightReader) -> Tensor:
    """The target's id of each draft token. `d2t` holds the differences."""
    size, target_size = config.draft_vocab_size, config.layer.vocab_size
    ids = torch.arange(size)
    if size < target_size or weights.has("d2t"):
        ids += weights.integers("d2t", size)
    if ids.min() < 0 or ids.max() >= target_size or len(ids.unique()) < size:
        raise StartupError("tensor d2t does not give each draft token its own target token")
    return ids
