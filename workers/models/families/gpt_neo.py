"""GPT-Neo: learned positions, unscaled attention, and layers that are global or windowed."""

from functools import partial
from typing import Annotated, Self

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt, Strict, model_validator
from torch import Tensor
from torch.nn import functional

from workers.backends.attention import AttentionShape, ForwardBatch
from workers.models.base import LayerHook, LayerWeights, Model
from workers.models.families.model_config import ModelConfig, TanhGelu
from workers.models.weights.reader import WeightReader
from workers.models.weights.shards import even_shard, head_shards


class GptNeoConfig(ModelConfig):
    ARCHITECTURE = "GPTNeoForCausalLM"

    vocab_size: PositiveInt = 50_257
    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt | None = None
    num_layers: PositiveInt = Field(
        24, validation_alias=AliasChoices("num_hidden_layers", "num_layers")
    )
    num_heads: PositiveInt = Field(
        16, validation_alias=AliasChoices("num_attention_heads", "num_heads")
    )
    window_size: PositiveInt = 256
    activation_function: TanhGelu = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    tie_word_embeddings: bool = True
    eos_token_id: int | list[int] | None = 50_256
    attention_layers: list[str] | None = None
    # The same in short: runs of kinds, and how often each repeats. JSON has no tuples.
    attention_types: list[Annotated[tuple[list[str], NonNegativeInt], Strict(False)]] | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        runs = [(["global", "local"], 12)] if self.attention_types is None else self.attention_types
        kinds = self.attention_layers or [kind for run, times in runs for kind in run * times]
        if len(kinds) != self.num_layers:
            raise ValueError(
                f"attention_types names {len(kinds)} layers, and num_layers is {self.num_layers}"
            )
        self.attention_layers = kinds
        return self

    @property
    def inner_size(self) -> int:
        return self.intermediate_size or 4 * self.hidden_size

    @property
    def shape(self) -> AttentionShape:
        kinds = self.attention_layers or []
        return AttentionShape(
            heads=self.num_heads,
            kv_heads=self.num_heads,
            head_dim=self.hidden_size // self.num_heads,
            scale=1.0,
            windows=tuple(self.window_size if kind == "local" else None for kind in kinds),
        )

    def tensor_name(self, stored: str) -> str | None:
        is_mask = stored.endswith((".attn.attention.bias", ".attn.attention.masked_bias"))
        return None if is_mask else stored


def _layer_norm(config: GptNeoConfig, weights: WeightReader, name: str) -> "partial[Tensor]":
    return partial(
        functional.layer_norm,
        normalized_shape=(config.hidden_size,),
        weight=weights.tensor(f"{name}.weight", config.hidden_size),
        bias=weights.tensor(f"{name}.bias", config.hidden_size),
        eps=config.layer_norm_epsilon,
    )


class _Layer:
    def __init__(self, config: GptNeoConfig, weights: WeightReader, name: str) -> None:
        hidden = config.hidden_size
        inner = even_shard(config.inner_size, weights.ranks)
        heads, _ = head_shards(config.shape, weights.ranks)
        attn = f"{name}.attn.attention"
        self.attention_norm = _layer_norm(config, weights, f"{name}.ln_1")
        self.qkv = weights.linear({f"{attn}.{x}_proj": heads for x in "qkv"}, hidden, bias=False)
        self.out = weights.row_parallel_linear(f"{attn}.out_proj", hidden, heads, bias=True)
        self.mlp_norm = _layer_norm(config, weights, f"{name}.ln_2")
        self.up = weights.linear({f"{name}.mlp.c_fc": inner}, hidden, bias=True)
        self.down = weights.row_parallel_linear(f"{name}.mlp.c_proj", hidden, inner, bias=True)


class GptNeo(Model):
    @staticmethod
    def layer_weights(config: GptNeoConfig, tp_size: int) -> LayerWeights:
        rows = 4 * config.hidden_size + 2 * config.inner_size
        return LayerWeights(config.num_layers * config.hidden_size * rows // tp_size, 0)

    def __init__(self, config: GptNeoConfig, weights: WeightReader, context: int) -> None:
        hidden, positions = config.hidden_size, config.max_position_embeddings
        self.hidden_size = hidden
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
        self, tokens: Tensor, batch: ForwardBatch, watch: LayerHook | None = None
    ) -> Tensor:
        x = self.embed(tokens) + self._positions[batch.positions]
        for index, layer in enumerate(self._layers):
            if watch:
                watch(index, x)
            x += layer.out(batch.attend(index, layer.qkv(layer.attention_norm(x))))
            x += layer.down(functional.gelu(layer.up(layer.mlp_norm(x)), approximate="tanh"))
        return self._norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)
