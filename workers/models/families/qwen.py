"""Qwen2 has biases on queries, keys and values. Qwen3 has norms on the heads instead."""

from dataclasses import replace

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from workers.models.families.decoder_config import DecoderConfig, LayerType
from workers.models.layers.base import FeedForwardSpec, MixerSpec
from workers.models.layers.moe import MoESpec
from workers.models.layers.softmax_router import SoftmaxRouterSpec


class _QwenDefaults(DecoderConfig):
    """The defaults and the window that all Qwens share."""

    vocab_size: PositiveInt = 151_936
    max_position_embeddings: PositiveInt = 32_768
    eos_token_id: int | list[int] | None = None
    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window and self.sliding_window else None


class Qwen2Config(_QwenDefaults):
    """Qwen2 and Qwen2.5, whose later layers may have a window."""

    ARCHITECTURE = "Qwen2ForCausalLM"

    intermediate_size: PositiveInt = 22_016
    num_key_value_heads: PositiveInt | None = 32
    max_window_layers: int = 28  # despite its name, the first layer that has the window
    layer_types: list[LayerType] | None = None

    @property
    def windows(self) -> tuple[int | None, ...]:
        late = [layer >= self.max_window_layers for layer in range(self.num_hidden_layers)]
        return self.windows_of(self.window, self.layer_types, late)

    def mixer(self, index: int) -> MixerSpec:
        return replace(self.attention(index), qkv_bias=True)


class Qwen3Config(Qwen2Config):
    """The dense Qwen3."""

    ARCHITECTURE = "Qwen3ForCausalLM"

    head_dim: PositiveInt = 128
    attention_bias: bool = False

    def mixer(self, index: int) -> MixerSpec:
        bias = self.attention_bias
        return replace(
            self.attention(index), qkv_bias=bias, output_bias=bias, qk_norm=self.head_norm
        )


class Qwen3MoeConfig(_QwenDefaults):
    """Qwen3 with experts, in all its layers or in some."""

    ARCHITECTURE = "Qwen3MoeForCausalLM"

    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 6144
    num_hidden_layers: PositiveInt = 24
    num_key_value_heads: PositiveInt = 4
    attention_bias: bool = False
    moe_intermediate_size: PositiveInt = 768
    num_experts: PositiveInt = Field(
        128, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    @property
    def windows(self) -> tuple[int | None, ...]:
        return (self.window,) * self.num_hidden_layers

    def mixer(self, index: int) -> MixerSpec:
        bias = self.attention_bias
        return replace(
            self.attention(index), qkv_bias=bias, output_bias=bias, qk_norm=self.head_norm
        )

    def feed_forward(self, index: int) -> FeedForwardSpec:
        if (index + 1) % self.decoder_sparse_step or index in (self.mlp_only_layers or []):
            return super().feed_forward(index)
        router = SoftmaxRouterSpec(self.num_experts, self.num_experts_per_tok, self.norm_topk_prob)
        return MoESpec(self.hidden_size, self.moe_intermediate_size, router)
