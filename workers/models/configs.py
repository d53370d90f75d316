"""Each family's `config.json`, read as `transformers` reads it, which takes seconds to import."""

from typing import Annotated, Any, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    Strict,
    ValidationError,
    model_validator,
)

_LLAMA3_ROPE = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"


class ModelConfig(BaseModel):
    model_config = ConfigDict(strict=True)

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    max_position_embeddings: PositiveInt = 2048
    eos_token_id: int | list[int] | None
    tie_word_embeddings: bool
    dtype: str | None = None
    torch_dtype: str | None = None  # its earlier name

    @classmethod
    def from_dict(cls, written: dict[str, Any]) -> Self:
        """Raises `ValueError`, with one line that names the setting."""
        try:
            return cls.model_validate(written)
        except ValidationError as error:
            first = error.errors()[0]
            what = f"{first['loc'][0]} is {first['input']!r}: " if first["loc"] else ""
            raise ValueError(what + first["msg"].removeprefix("Value error, ")) from error


class LlamaConfig(ModelConfig):
    vocab_size: PositiveInt = 32_000
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11_008
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    eos_token_id: int | list[int] | None = 2
    rope_parameters: dict[str, Any] | None = None
    # Earlier ways to write those, which are merged into them.
    rope_scaling: dict[str, Any] | None = None
    rope_theta: Any = 10_000.0
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: PositiveInt | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("num_attention_heads does not divide hidden_size")
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        if self.head_dim % 2:
            raise ValueError(f"head_dim is {self.head_dim}, and RoPE needs an even one")
        self.rope_parameters = self._merged_rope()
        return self

    def _merged_rope(self) -> dict[str, Any]:
        rope = dict(self.rope_scaling or self.rope_parameters or {})
        if any(isinstance(value, dict) for value in rope.values()):
            raise ValueError("rope_parameters for each kind of layer are not supported")
        rope.setdefault("rope_theta", self.rope_theta)
        rope["rope_type"] = str(rope.get("rope_type", rope.get("type", "default")))
        if self.partial_rotary_factor is not None:
            rope.setdefault("partial_rotary_factor", self.partial_rotary_factor)
        if is_llama3 := rope["rope_type"] == "llama3":
            trained = rope.get("original_max_position_embeddings", self.max_position_embeddings)
            trained = self.original_max_position_embeddings or trained
            rope["original_max_position_embeddings"] = trained
        for name in "rope_theta", *(_LLAMA3_ROPE if is_llama3 else ()):
            if not isinstance(value := rope.get(name), int | float) or value <= 0:
                raise ValueError(f"RoPE's {name} is {value!r}, and must be above 0")
        return rope


class GptNeoConfig(ModelConfig):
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
    activation_function: str = "gelu_new"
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
