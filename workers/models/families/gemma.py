"""Gemma 2 caps its scores. Gemma 3 has norms on the heads, and a RoPE for each kind of layer."""

import re
from typing import Any, Self

from pydantic import PositiveFloat, PositiveInt

from workers.models.families.decoder_config import ArchSpec, DecoderConfig, LayerType
from workers.models.families.model_config import TanhGelu
from workers.models.layers.rope import RopeParameters, complete_rope


class _Gemma(DecoderConfig):
    FITS_FLOAT16 = False

    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 26
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = 256
    hidden_act: Any = None  # a leftover in published configs, which the next one replaces
    hidden_activation: TanhGelu = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    eos_token_id: int | list[int] | None = 1
    attention_bias: bool = False
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: PositiveInt = 4096
    layer_types: list[LayerType] | None = None
    final_logit_softcapping: PositiveFloat | None = None

    def _design(self, period: int) -> ArchSpec:
        """Of every `period` layers, the last has no window."""
        usual = [(layer + 1) % period > 0 for layer in range(self.num_hidden_layers)]
        return ArchSpec(
            windows=self.windows_of(self.sliding_window, self.layer_types, usual),
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
            activation="gelu",
            output_norms=True,
            norms_plus_one=True,
            embedding_scale=self.hidden_size**0.5,
            attention_scale=self.query_pre_attn_scalar**-0.5,
            logit_cap=self.final_logit_softcapping,
        )


class Gemma2Config(_Gemma):
    ARCHITECTURE = "Gemma2ForCausalLM"

    vocab_size: PositiveInt = 256_000
    max_position_embeddings: PositiveInt = 8192
    attn_logit_softcapping: PositiveFloat | None = 50.0
    final_logit_softcapping: PositiveFloat | None = 30.0

    @property
    def design(self) -> ArchSpec:
        return self._design(2)._replace(attention_cap=self.attn_logit_softcapping)


class Gemma3TextConfig(_Gemma):
    ARCHITECTURE = "Gemma3ForCausalLM"

    vocab_size: PositiveInt = 262_208
    max_position_embeddings: PositiveInt = 131_072
    rope_parameters: dict[LayerType, RopeParameters | None] | None = None  # type: ignore[assignment]
    # Earlier ways to write those and `layer_types`.
    rope_theta: Any = 1_000_000.0
    rope_local_base_freq: Any = 10_000.0
    sliding_window_pattern: PositiveInt | None = None

    @property
    def design(self) -> ArchSpec:
        return self._design(self.sliding_window_pattern or 6)._replace(head_norms=True)

    def rope(self, window: int | None) -> RopeParameters:
        kinds, context = self.rope_parameters or {}, self.max_position_embeddings
        if window:
            local = kinds.get("sliding_attention") or {}
            return complete_rope(local, self.rope_local_base_freq, context)
        written = (kinds.get("full_attention") or {}) | (self.rope_scaling or {})
        return complete_rope(written, self.rope_theta, context)


class Gemma3Config(Gemma3TextConfig):
    """The text model of a checkpoint that can also see."""

    ARCHITECTURE = "Gemma3ForConditionalGeneration"

    final_logit_softcapping: None = None  # `transformers` heeds it only in a model for text alone

    @classmethod
    def from_file(cls, written: dict[str, Any]) -> Self:
        if not isinstance(text := written.get("text_config") or {}, dict):
            raise ValueError(f"text_config is {text!r}")
        shared = "dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings"
        return super().from_file(
            text | {k: written[k] for k in shared if written.get(k) is not None}
        )

    def tensor_name(self, stored: str) -> str | None:
        if re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", stored):
            return None
        own = re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", stored)
        return super().tensor_name(own.replace("model.lm_head.", "lm_head."))
