"""Gemma 2 caps its scores. Gemma 3 has norms on the heads, and a RoPE for each kind of layer."""

from dataclasses import replace
from typing import Any, Self

from pydantic import PositiveFloat, PositiveInt

from workers.backends.attention import AttentionShape
from workers.models.families.decoder_config import ArchSpec, DecoderConfig, LayerType
from workers.models.families.model_config import TanhGelu, text_config_of, text_tensor_name
from workers.models.layers.attention import SelfAttentionSpec
from workers.models.layers.base import FeedForwardSpec
from workers.models.layers.decoder_layer import LayerSpec
from workers.models.layers.gated_mlp import GatedMLPSpec
from workers.models.layers.norm import RMSNormSpec
from workers.models.layers.rope import RopeParameters, complete_rope
from workers.models.layers.sandwich_layer import SandwichLayerSpec


class _Gemma(DecoderConfig):
    """What Gemma 2 and 3 share: sandwich norms, GELU, a scaled embedding and some windows."""

    FITS_FLOAT16 = False

    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 26
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = 256
    hidden_act: Any = None  # a leftover in published configs, which `hidden_activation` replaces
    hidden_activation: TanhGelu = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    eos_token_id: int | list[int] | None = 1
    attention_bias: bool = False
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: PositiveInt = 4096
    layer_types: list[LayerType] | None = None
    final_logit_softcapping: PositiveFloat | None = None

    @property
    def arch(self) -> ArchSpec:
        return super().arch._replace(
            embedding_scale=self.hidden_size**0.5, logit_soft_cap=self.final_logit_softcapping
        )

    def layer(self, index: int) -> LayerSpec:
        return SandwichLayerSpec(self.mixer(index), self.feed_forward(index), self.norm)

    def mixer(self, index: int) -> SelfAttentionSpec:
        bias = self.attention_bias
        return replace(self.attention(index), qkv_bias=bias, output_bias=bias)

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return GatedMLPSpec(self.hidden_size, self.intermediate_size, activation="gelu")

    @property
    def norm(self) -> RMSNormSpec:
        return replace(super().norm, plus_one=True)

    @property
    def shape(self) -> AttentionShape:
        return replace(super().shape, scale=self.query_pre_attn_scalar**-0.5)

    def _periodic_windows(self, period: int) -> tuple[int | None, ...]:
        """Unless `layer_types` says otherwise, the last of every `period` layers has no window."""
        slides = [(layer + 1) % period > 0 for layer in range(self.num_hidden_layers)]
        return self.windows_of(self.sliding_window, self.layer_types, slides)


class Gemma2Config(_Gemma):
    """Gemma 2, which soft-caps attention scores and logits."""

    ARCHITECTURE = "Gemma2ForCausalLM"

    vocab_size: PositiveInt = 256_000
    max_position_embeddings: PositiveInt = 8192
    attn_logit_softcapping: PositiveFloat | None = 50.0
    final_logit_softcapping: PositiveFloat | None = 30.0

    @property
    def windows(self) -> tuple[int | None, ...]:
        return self._periodic_windows(2)

    @property
    def shape(self) -> AttentionShape:
        return replace(super().shape, soft_cap=self.attn_logit_softcapping)


class Gemma3TextConfig(_Gemma):
    """Gemma 3, from a checkpoint for text alone."""

    ARCHITECTURE = "Gemma3ForCausalLM"

    vocab_size: PositiveInt = 262_208
    max_position_embeddings: PositiveInt = 131_072
    rope_parameters: dict[LayerType, RopeParameters | None] | None = None  # type: ignore[assignment]
    # Older spellings of `rope_parameters` and `layer_types`.
    rope_theta: Any = 1_000_000.0
    rope_local_base_freq: Any = 10_000.0
    sliding_window_pattern: PositiveInt | None = None

    @property
    def windows(self) -> tuple[int | None, ...]:
        return self._periodic_windows(self.sliding_window_pattern or 6)

    def mixer(self, index: int) -> SelfAttentionSpec:
        return replace(super().mixer(index), qk_norm=self.head_norm)

    def rope(self, window: int | None) -> RopeParameters:
        kinds, context = self.rope_parameters or {}, self.max_position_embeddings
        if window:
            local = kinds.get("sliding_attention") or {}
            return complete_rope(local, self.rope_local_base_freq, context)
        # Unlike in `transformers`, the `type` of `rope_scaling` and YaRN's `truncate` count.
        written = (kinds.get("full_attention") or {}) | (self.rope_scaling or {})
        return complete_rope(written, self.rope_theta, context)


class Gemma3Config(Gemma3TextConfig):
    """The text model of a multimodal Gemma 3 checkpoint."""

    ARCHITECTURE = "Gemma3ForConditionalGeneration"

    final_logit_softcapping: None = None  # `transformers` heeds it only in a model for text alone

    @classmethod
    def from_file(cls, written: dict[str, Any]) -> Self:
        return super().from_file(text_config_of(written))

    def tensor_name(self, stored: str) -> str | None:
        own = text_tensor_name(stored, ("vision_tower", "multi_modal_projector"))
        return own and super().tensor_name(own)
