"""Mistral is Llama with a window, and Mixtral is Mistral with experts."""

from typing import Any

from pydantic import AliasChoices, Field, PositiveInt

from workers.models.families.decoder_config import DecoderConfig, LayerType
from workers.models.layers.base import FeedForwardSpec
from workers.models.layers.moe import MoESpec
from workers.models.layers.softmax_router import SoftmaxRouterSpec


class _MistralDefaults(DecoderConfig):
    """The defaults that Mistral and Mixtral share."""

    intermediate_size: PositiveInt = 14_336
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131_072


class MistralConfig(_MistralDefaults):
    """Mistral, with a window in every layer unless `layer_types` says otherwise."""

    ARCHITECTURE = "MistralForCausalLM"

    sliding_window: PositiveInt | None = 4096
    layer_types: list[LayerType] | None = None

    @property
    def windows(self) -> tuple[int | None, ...]:
        every = [True] * self.num_hidden_layers
        return self.windows_of(self.sliding_window, self.layer_types, every)


class MinistralConfig(MistralConfig):
    """The name under which `transformers` saves a Mistral that has `layer_types`."""

    ARCHITECTURE = "MinistralForCausalLM"


class MixtralConfig(_MistralDefaults):
    """Mixtral, with experts in every layer."""

    ARCHITECTURE = "MixtralForCausalLM"

    rms_norm_eps: float = 1e-5
    rope_theta: Any = 1_000_000.0
    sliding_window: PositiveInt | None = None
    num_experts: PositiveInt = Field(
        8, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt = 2

    @property
    def windows(self) -> tuple[int | None, ...]:
        return (self.sliding_window,) * self.num_hidden_layers

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return MoESpec(
            self.hidden_size,
            self.intermediate_size,
            SoftmaxRouterSpec(self.num_experts, self.num_experts_per_tok, renormalize=True),
            module="block_sparse_moe",
            projections=("w1", "w3", "w2"),
        )
