"""GPT-Neo: learned positions, unscaled attention, and layers that are global or windowed."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Self

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt, Strict, model_validator
from torch import Tensor
from torch.nn import functional

from workers.backends.attention import AttentionShape, ForwardBatch
from workers.models.base import LayerHook, Model
from workers.models.families.model_config import ModelConfig, TanhGelu
from workers.models.layers.attention import SelfAttentionSpec
from workers.models.layers.base import FeedForward, FeedForwardSpec
from workers.models.layers.embedding import VocabParallelEmbedding
from workers.models.layers.loader import LayerLoader
from workers.models.quantization.base import BytesPerWeight
from workers.models.weights.shards import even_shard


class GptNeoConfig(ModelConfig):
    """GPT-Neo's config, whose keys differ from Llama's."""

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
    # `attention_layers` in short: runs of kinds, and how often each repeats. JSON has no tuples.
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
    def mixer(self) -> SelfAttentionSpec:
        return SelfAttentionSpec(
            self.shape,
            self.hidden_size,
            self.hidden_size,
            rope=None,
            output_bias=True,
            module="attn.attention",
            output_module="out_proj",
        )

    @property
    def feed_forward(self) -> FeedForwardSpec:
        return _MLPSpec(self.hidden_size, self.intermediate_size or 4 * self.hidden_size)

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


@dataclass(frozen=True)
class _MLPSpec(FeedForwardSpec):
    """The sizes of an `_MLP`."""

    hidden_size: int
    intermediate_size: int

    def load(self, loader: LayerLoader, prefix: str) -> FeedForward:
        return _MLP(self, loader, f"{prefix}.mlp")

    def weight_bytes(self, sizes: BytesPerWeight, tp_size: int) -> float:
        return 2 * self.hidden_size * self.intermediate_size * sizes.linear / tp_size


class _MLP(FeedForward):
    """Two projections with a GELU between them, and no gate."""

    def __init__(self, spec: _MLPSpec, loader: LayerLoader, module: str) -> None:
        hidden, shard = spec.hidden_size, even_shard(spec.intermediate_size, loader.ranks)
        self._up = loader.linear({f"{module}.c_fc": shard}, hidden, bias=True)
        self._down = loader.row_parallel_linear(f"{module}.c_proj", hidden, shard, bias=True)

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return self._down(functional.gelu(self._up(x), approximate="tanh"))


def _layer_norm(config: GptNeoConfig, loader: LayerLoader, module: str) -> "partial[Tensor]":
    return partial(
        functional.layer_norm,
        normalized_shape=(config.hidden_size,),
        weight=loader.reader.tensor(f"{module}.weight", config.hidden_size),
        bias=loader.reader.tensor(f"{module}.bias", config.hidden_size),
        eps=config.layer_norm_epsilon,
    )


class _Layer:
    """Attention and an MLP, each after a LayerNorm."""

    def __init__(self, config: GptNeoConfig, loader: LayerLoader, index: int) -> None:
        prefix = f"transformer.h.{index}"
        self._attention_norm = _layer_norm(config, loader, f"{prefix}.ln_1")
        self._attention = config.mixer.load(loader, prefix, index)
        self._mlp_norm = _layer_norm(config, loader, f"{prefix}.ln_2")
        self._mlp = config.feed_forward.load(loader, prefix)

    def forward(self, residual: Tensor, batch: ForwardBatch) -> None:
        """Add both parts' results to the residual stream in place."""
        residual += self._attention.forward(self._attention_norm(residual), batch, rotations=[])
        residual += self._mlp.forward(self._mlp_norm(residual), batch)


class GptNeo(Model):
    """GPT-Neo's forward pass. Its LayerNorms and learned positions do not fit `Decoder`."""

    @staticmethod
    def layer_bytes(config: GptNeoConfig, sizes: BytesPerWeight, tp_size: int) -> float:
        parts = config.mixer, config.feed_forward
        return config.num_layers * sum(part.weight_bytes(sizes, tp_size) for part in parts)

    def __init__(self, config: GptNeoConfig, loader: LayerLoader) -> None:
        self.hidden_size = hidden = config.hidden_size
        self._eps = config.layer_norm_epsilon
        self._embedding = VocabParallelEmbedding(
            loader, "transformer.wte", config.vocab_size, hidden, config.tie_word_embeddings
        )
        self._position_embedding = loader.reader.tensor(
            "transformer.wpe.weight", config.max_position_embeddings, hidden
        )
        self._layers = [_Layer(config, loader, index) for index in range(config.num_layers)]
        self._norm = _layer_norm(config, loader, "transformer.ln_f")

    @property
    def identity(self) -> dict[str, str]:
        return {"eps": str(self._eps)}

    def embed(self, tokens: Tensor) -> Tensor:
        return self._embedding.embed(tokens)

    def forward(self, tokens: Tensor, batch: ForwardBatch, hook: LayerHook | None = None) -> Tensor:
        residual = self.embed(tokens) + self._position_embedding[batch.positions]
        for index, layer in enumerate(self._layers):
            if hook:
                hook(index, residual)
            layer.forward(residual, batch)
        return self._norm(residual)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._embedding.logits(hidden)
