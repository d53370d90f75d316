"""Qwen2 has biases on queries, keys and values. Qwen3 has norms on the heads instead."""

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from workers.models.families.decoder_config import ArchSpec, DecoderConfig, LayerType, MoEConfig


class _Defaults(DecoderConfig):
    vocab_size: PositiveInt = 151_936
    max_position_embeddings: PositiveInt = 32_768
    eos_token_id: int | list[int] | None = None
    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096

    @property
    def window(self) -> int | None:
        return (self.use_sliding_window and self.sliding_window) or None


class Qwen2Config(_Defaults):
    ARCHITECTURE = "Qwen2ForCausalLM"

    intermediate_size: PositiveInt = 22_016
    num_key_value_heads: PositiveInt | None = 32
    max_window_layers: int = 28  # despite its name, the first layer that has the window
    layer_types: list[LayerType] | None = None

    @property
    def design(self) -> ArchSpec:
        late = [layer >= self.max_window_layers for layer in range(self.num_hidden_layers)]
        return ArchSpec(windows=self.windows_of(self.window, self.layer_types, late), qkv_bias=True)


class Qwen3Config(Qwen2Config):
    ARCHITECTURE = "Qwen3ForCausalLM"

    head_dim: PositiveInt = 128
    attention_bias: bool = False

    @property
    def design(self) -> ArchSpec:
        bias = self.attention_bias
        return super().design._replace(qkv_bias=bias, out_bias=bias, head_norms=True)


class Qwen3MoeConfig(_Defaults):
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
    def design(self) -> ArchSpec:
        step, bias = self.decoder_sparse_step, self.attention_bias
        sparse = range(step - 1, self.num_hidden_layers, step)
        mixture = MoEConfig(
            layers=tuple(layer for layer in sparse if layer not in (self.mlp_only_layers or [])),
            experts=self.num_experts,
            chosen=self.num_experts_per_tok,
            inner_size=self.moe_intermediate_size,
            renormalises=self.norm_topk_prob,
        )
        windows = (self.window,) * self.num_hidden_layers
        return ArchSpec(windows, qkv_bias=bias, out_bias=bias, head_norms=True, mixture=mixture)
