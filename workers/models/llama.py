"""Llama, and what shares its architecture, such as SmolLM2."""

import json
from typing import Any

from torch import Tensor

from workers.backends.attention import Attend, AttentionShape
from workers.backends.base import Backend
from workers.errors import StartupError
from workers.models.base import Model, Watch
from workers.models.cuts import Dimension, even_cut, head_cuts
from workers.models.rope import check_rope, rope_table
from workers.models.weights import Weights


class LlamaLayer:
    def __init__(self, config: Any, weights: Weights, name: str, qkv_inputs: int) -> None:
        hidden, inner = config.hidden_size, even_cut(config.intermediate_size, weights.ranks)
        q, kv = head_cuts(Llama.attention_shape(config), weights.ranks)
        attn, mlp = f"{name}.self_attn", f"{name}.mlp"
        qkv: dict[str, Dimension] = {
            f"{attn}.q_proj": q,
            f"{attn}.k_proj": kv,
            f"{attn}.v_proj": kv,
        }
        gate_up = f"{mlp}.gate_proj", f"{mlp}.up_proj"
        self.attention_norm = weights.tensor(f"{name}.input_layernorm.weight", hidden)
        self.qkv = weights.linear(qkv, qkv_inputs, config.attention_bias)
        self.out = weights.summed_linear(f"{attn}.o_proj", hidden, q, config.attention_bias)
        self.mlp_norm = weights.tensor(f"{name}.post_attention_layernorm.weight", hidden)
        self.gated = weights.gated_linear(*gate_up, inner, hidden, config.mlp_bias)
        self.down = weights.summed_linear(f"{mlp}.down_proj", hidden, inner, config.mlp_bias)


class Llama(Model):
    @staticmethod
    def attention_shape(config: Any) -> AttentionShape:
        if config.hidden_act != "silu":
            raise StartupError(f"hidden_act {config.hidden_act!r} is not supported")
        if config.num_attention_heads % config.num_key_value_heads:
            raise StartupError("num_key_value_heads does not divide num_attention_heads")
        check_rope(config.rope_parameters)
        return AttentionShape(
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            scale=config.head_dim**-0.5,
            windows=(None,) * config.num_hidden_layers,
        )

    @staticmethod
    def layer_weights(config: Any, width: int) -> int:
        shape = Llama.attention_shape(config).part(width)
        attention = 2 * (shape.heads + shape.kv_heads) * shape.head_dim
        rows = attention + 3 * config.intermediate_size // width
        return int(config.num_hidden_layers * config.hidden_size * rows)

    def __init__(self, config: Any, weights: Weights, backend: Backend, context: int) -> None:
        self._backend = backend
        self._shape = self.attention_shape(config).part(weights.ranks.width)
        self._eps: float = config.rms_norm_eps
        self._rope_parameters = config.rope_parameters
        self._rope = rope_table(config.rope_parameters, config.head_dim, context).to(backend.device)
        vocab, hidden = config.vocab_size, config.hidden_size
        self.width = hidden
        self._look_up, self._head = weights.embedding_and_head(
            "model.embed_tokens", vocab, hidden, config.tie_word_embeddings
        )
        layers = range(config.num_hidden_layers)
        self._layers = [LlamaLayer(config, weights, f"model.layers.{i}", hidden) for i in layers]
        self._norm = weights.tensor("model.norm.weight", hidden)

    @property
    def identity(self) -> dict[str, str]:
        return {"rope": json.dumps(self._rope_parameters, sort_keys=True), "eps": str(self._eps)}

    def embed(self, tokens: Tensor) -> Tensor:
        return self._look_up(tokens)

    def forward(
        self, tokens: Tensor, positions: Tensor, attend: Attend, watch: Watch | None = None
    ) -> Tensor:
        backend, eps = self._backend, self._eps
        rotate = backend.rope(self._rope, positions, self._shape)
        x = self.embed(tokens)
        residual = backend.zeros(len(x), self.width)
        for index, layer in enumerate(self._layers):
            qkv = layer.qkv(backend.add_rms_norm(x, residual, layer.attention_norm, eps))
            if watch:
                watch(index, residual)
            rotate(qkv)
            x = layer.out(attend(index, qkv))
            x = layer.down(layer.gated(backend.add_rms_norm(x, residual, layer.mlp_norm, eps)))
        return backend.add_rms_norm(x, residual, self._norm, eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)
