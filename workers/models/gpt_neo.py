"""GPT-Neo: learned positions, unscaled attention, and layers that are global or windowed."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from workers.backends.attention import Attend, AttentionShape
from workers.backends.base import Backend
from workers.errors import StartupError
from workers.models.base import Model, Watch
from workers.models.cuts import even_cut, head_cuts
from workers.models.weights import Weights


def _layer_norm(config: Any, weights: Weights, name: str) -> "partial[Tensor]":
    return partial(
        functional.layer_norm,
        normalized_shape=(config.hidden_size,),
        weight=weights.tensor(f"{name}.weight", config.hidden_size),
        bias=weights.tensor(f"{name}.bias", config.hidden_size),
        eps=config.layer_norm_epsilon,
    )


class _Layer:
    def __init__(self, config: Any, weights: Weights, name: str) -> None:
        hidden = config.hidden_size
        inner = even_cut(config.intermediate_size or 4 * hidden, weights.ranks)
        heads, _ = head_cuts(GptNeo.attention_shape(config), weights.ranks)
        attn = f"{name}.attn.attention"
        self.attention_norm = _layer_norm(config, weights, f"{name}.ln_1")
        self.qkv = weights.linear({f"{attn}.{x}_proj": heads for x in "qkv"}, hidden, bias=False)
        self.out = weights.summed_linear(f"{attn}.out_proj", hidden, heads, bias=True)
        self.mlp_norm = _layer_norm(config, weights, f"{name}.ln_2")
        self.up = weights.linear({f"{name}.mlp.c_fc": inner}, hidden, bias=True)
        self.down = weights.summed_linear(f"{name}.mlp.c_proj", hidden, inner, bias=True)


class GptNeo(Model):
    @staticmethod
    def attention_shape(config: Any) -> AttentionShape:
        if (activation := config.activation_function) != "gelu_new":
            raise StartupError(f"activation_function {activation!r} is not supported")
        kinds = config.attention_layers
        return AttentionShape(
            heads=config.num_heads,
            kv_heads=config.num_heads,
            head_dim=config.hidden_size // config.num_heads,
            scale=1.0,
            windows=tuple(config.window_size if kind == "local" else None for kind in kinds),
        )

    @staticmethod
    def layer_weights(config: Any, width: int) -> int:
        hidden: int = config.hidden_size
        inner: int = config.intermediate_size or 4 * hidden
        return int(config.num_layers) * hidden * (4 * hidden + 2 * inner) // width

    def __init__(self, config: Any, weights: Weights, backend: Backend, context: int) -> None:
        hidden, positions = config.hidden_size, config.max_position_embeddings
        self.width = hidden
        self._eps = config.layer_norm_epsilon
        self._look_up, self._head = weights.embedding_and_head(
            "transformer.wte", config.vocab_size, hidden, config.tie_word_embeddings
        )
        self._positions = weights.tensor("transformer.wpe.weight", positions, hidden)
        layers = range(config.num_layers)
        self._layers = [_Layer(config, weights, f"transformer.h.{i}") for i in layers]
        self._norm = _layer_norm(config, weights, "transformer.ln_f")

    @property
    def identity(self) -> dict[str, str]:
        return {"eps": str(self._eps)}

    def embed(self, tokens: Tensor) -> Tensor:
        return self._look_up(tokens)

    def forward(
        self, tokens: Tensor, positions: Tensor, attend: Attend, watch: Watch | None = None
    ) -> Tensor:
        x = self.embed(tokens) + self._positions[positions]
        for index, layer in enumerate(self._layers):
            if watch:
                watch(index, x)
            x += layer.out(attend(index, layer.qkv(layer.attention_norm(x))))
            x += layer.down(functional.gelu(layer.up(layer.mlp_norm(x)), approximate="tanh"))
        return self._norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)
