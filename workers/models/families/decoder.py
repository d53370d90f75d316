"""The forward pass of Llama, and of every family that a `Design` can describe."""

import json

import torch
from torch import Tensor

from workers.backends.attention import ForwardBatch
from workers.models.base import LayerHook, LayerWeights, Model
from workers.models.families.decoder_config import DecoderConfig
from workers.models.layers.decoder_layer import Layer, load_norm
from workers.models.layers.rope import rope_table
from workers.models.weights.reader import WeightReader


class Decoder(Model):
    @staticmethod
    def layer_weights(config: DecoderConfig, tp_size: int) -> LayerWeights:
        shape, layers, mixture = (
            config.shape.part(tp_size),
            config.num_hidden_layers,
            config.design.mixture,
        )
        sparse = len(mixture.layers) if mixture else 0
        rows = layers * 2 * (shape.heads + shape.kv_heads) * shape.head_dim
        rows += (layers - sparse) * 3 * config.intermediate_size // tp_size
        expert_rows = sparse * mixture.experts * 3 * mixture.inner_size // tp_size if mixture else 0
        return LayerWeights(rows * config.hidden_size, expert_rows * config.hidden_size)

    def __init__(self, config: DecoderConfig, weights: WeightReader, context: int) -> None:
        self._backend = backend = weights.backend
        self._config = config
        self._shape = shape = config.shape.part(weights.ranks.tp_size)
        self._design = design = config.design
        self.hidden_size = hidden = config.hidden_size
        # Kinds of layer whose RoPE is the same share a table.
        self._ropes = [json.dumps(config.rope(w), sort_keys=True) for w in shape.windows]
        self._tables = {
            rope: rope_table(json.loads(rope), shape.head_dim, context).to(backend.device)
            for rope in dict.fromkeys(self._ropes)
        }
        # Rounded first, as it was in training.
        self._embedding_scale = torch.tensor(
            design.embedding_scale or 1, dtype=backend.dtype
        ).item()
        self._look_up, self._head = weights.embedding_and_head(
            "model.embed_tokens", config.vocab_size, hidden, config.tie_word_embeddings
        )
        mixtures = dict.fromkeys(design.mixture.layers, design.mixture) if design.mixture else {}
        self._layers = [
            Layer(config, weights, f"model.layers.{index}", hidden, mixtures.get(index))
            for index in range(config.num_hidden_layers)
        ]
        self._norm = load_norm(config, weights, "model.norm", hidden)

    @property
    def identity(self) -> dict[str, str]:
        rope, eps = " ".join(self._tables), str(self._config.rms_norm_eps)
        return {"rope": rope, "eps": eps, "design": repr(self._design)}

    def embed(self, tokens: Tensor) -> Tensor:
        return self._look_up(tokens)

    def forward(
        self, tokens: Tensor, batch: ForwardBatch, watch: LayerHook | None = None
    ) -> Tensor:
        backend, shape = self._backend, self._shape
        rotate = {
            rope: backend.rope(table, batch.positions, shape)
            for rope, table in self._tables.items()
        }
        x = self.embed(tokens)
        if self._design.embedding_scale:
            x *= self._embedding_scale
        residual = backend.zeros(len(x), self.hidden_size)
        for index, layer in enumerate(self._layers):
            qkv = layer.qkv(backend.add_rms_norm(x, residual, *layer.attention_norm))
            if watch:
                watch(index, residual)
            if layer.head_norms:
                backend.norm_heads(qkv, shape, range(shape.heads), *layer.head_norms[0])
                keys = range(shape.heads, shape.heads + shape.kv_heads)
                backend.norm_heads(qkv, shape, keys, *layer.head_norms[1])
            rotate[self._ropes[index]](qkv)
            x = layer.out(batch.attend(index, qkv))
            x = layer.mlp(backend.add_rms_norm(x, residual, *layer.mlp_norm))
        return backend.add_rms_norm(x, residual, *self._norm)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._head(hidden)
        cap = self._design.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits
