"""What the families of `Decoder` have in common, and the ways in which they can differ."""

from abc import abstractmethod
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, PositiveInt, model_validator

from workers.backends.attention import AttentionShape
from workers.models.families.model_config import ModelConfig
from workers.models.layers.rope import ORIGINAL_CONTEXT, RopeParameters, complete_rope
from workers.models.weights.shards import ALIGNMENT

LayerType = Literal["full_attention", "sliding_attention"]


class MoEConfig(NamedTuple):
    layers: tuple[int, ...]  # those that have experts in place of one MLP
    experts: int
    chosen: int  # for each token
    inner_size: int
    renormalises: bool  # so that the shares of the chosen add up to one
    block: str = "mlp"
    projections: tuple[str, str, str] = "gate_proj", "up_proj", "down_proj"


class ArchSpec(NamedTuple):
    """The defaults are Llama's."""

    windows: tuple[int | None, ...] = ()  # one for each layer, if any layer has one
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    activation: Literal["silu", "gelu"] = "silu"
    head_norms: bool = False  # on each head of the queries and the keys
    output_norms: bool = False  # on what attention and the MLP add to the residual stream
    norms_plus_one: bool = False  # a norm's gain is one more than its weight
    embedding_scale: float | None = None
    attention_scale: float | None = None  # in place of `head_dim ** -0.5`
    attention_cap: float | None = None
    logit_cap: float | None = None
    mixture: MoEConfig | None = None


class DecoderConfig(ModelConfig):
    """A family restates each default that `transformers` gives it differently."""

    vocab_size: PositiveInt = 32_000
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11_008
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: Literal["silu", "swish"] = "silu"  # two names for one function
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    eos_token_id: int | list[int] | None = 2
    rope_parameters: RopeParameters | None = None
    # Earlier ways to write those.
    rope_scaling: RopeParameters | None = None
    rope_theta: Any = 10_000.0
    partial_rotary_factor: float | None = Field(None, ge=1, le=1)
    original_max_position_embeddings: PositiveInt | None = None

    @property
    @abstractmethod
    def design(self) -> ArchSpec: ...

    @property
    def shape(self) -> AttentionShape:
        design, heads = self.design, self.num_attention_heads
        head_dim = self.head_dim or self.hidden_size // heads
        return AttentionShape(
            heads=heads,
            kv_heads=self.num_key_value_heads or heads,
            head_dim=head_dim,
            scale=design.attention_scale or head_dim**-0.5,
            windows=design.windows or (None,) * self.num_hidden_layers,
            soft_cap=design.attention_cap,
        )

    @property
    def context(self) -> int:
        """Qwen's instructions for a longer one add YaRN, and leave the old limit in place."""
        rope = self.rope(None)
        stretched = (
            int(rope[ORIGINAL_CONTEXT] * rope["factor"]) if rope["rope_type"] == "yarn" else 0
        )
        return max(self.max_position_embeddings, stretched)

    def rope(self, window: int | None) -> RopeParameters:
        """Of the layers with this window."""
        written = self.rope_scaling or self.rope_parameters or {}
        trained = self.original_max_position_embeddings
        return complete_rope(written, self.rope_theta, self.max_position_embeddings, trained)

    def tensor_name(self, stored: str) -> str | None:
        return None if stored.endswith(".rotary_emb.inv_freq") else stored

    def windows_of(
        self, window: int | None, kinds: list[LayerType] | None, usual: list[bool]
    ) -> tuple[int | None, ...]:
        """`usual` says which layers slide if the config has no `layer_types`."""
        if kinds is None:
            return tuple(window if slides else None for slides in usual)
        if len(kinds) != self.num_hidden_layers:
            raise ValueError(f"layer_types names {len(kinds)} layers of {self.num_hidden_layers}")
        if window is None and "sliding_attention" in kinds:
            raise ValueError("layer_types has sliding_attention, but sliding_window is off")
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.head_dim and self.hidden_size % self.num_attention_heads:
            raise ValueError("num_attention_heads does not divide hidden_size")
        shape = self.shape
        if shape.heads % shape.kv_heads:
            raise ValueError("num_key_value_heads does not divide num_attention_heads")
        if shape.head_dim % 2:
            raise ValueError(f"head_dim is {shape.head_dim}, and RoPE needs an even one")
        for window in {None, *shape.windows}:
            self.rope(window)
        if mixture := self.design.mixture:
            if mixture.chosen > mixture.experts:
                raise ValueError(f"num_experts_per_tok is above the {mixture.experts} experts")
            if self.hidden_size % ALIGNMENT:
                raise ValueError(f"experts need a hidden_size that is a multiple of {ALIGNMENT}")
        return self
