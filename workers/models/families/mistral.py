"""Mistral is Llama with a window, and Mixtral is Mistral with experts."""

from typing import Any

from pydantic import AliasChoices, Field, PositiveInt

from workers.models.families.decoder_config import ArchSpec, DecoderConfig, LayerType, MoEConfig


class _Defaults(DecoderConfig):
    intermediate_size: PositiveInt = 14_336
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131_072


class MistralConfig(_Defaults):
    ARCHITECTURE = "MistralForCausalLM"

    sliding_window: PositiveInt | None = 4096
    layer_types: list[LayerType] | None = None

    @property
    def design(self) -> ArchSpec:
        every = [True] * self.num_hidden_layers
        return ArchSpec(windows=self.windows_of(self.sliding_window, self.layer_types, every))


class MinistralConfig(MistralConfig):
    """The name under which `transformers` saves a Mistral that has `layer_types`."""

    ARCHITECTURE = "MinistralForCausalLM"


class MixtralConfig(_Defaults):
    ARCHITECTURE = "MixtralForCausalLM"

    rms_norm_eps: float = 1e-5
    rope_theta: Any = 1_000_000.0
    sliding_window: PositiveInt | None = None
    num_experts: PositiveInt = Field(
        8, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt = 2

    @property
    def design(self) -> ArchSpec:
        mixture = MoEConfig(
            layers=tuple(range(self.num_hidden_layers)),
            experts=self.num_experts,
            chosen=self.num_experts_per_tok,
            inner_size=self.intermediate_size,
            renormalises=True,
            block="block_sparse_moe",
            projections=("w1", "w3", "w2"),
        )
        return ArchSpec(windows=(self.sliding_window,) * self.num_hidden_layers, mixture=mixture)
