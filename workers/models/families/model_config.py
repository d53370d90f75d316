"""`config.json`, read as `transformers` reads it, but without that slow import."""

import re
from abc import abstractmethod
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from workers.backends.attention import AttentionShape
from workers.models.families.mtp_spec import MtpSpec

# Each changes the results of some model, so a family that does not read it refuses it.
# Any other key that a family does not read is ignored.
CONSEQUENTIAL = (
    "attention_bias",
    "attention_chunk_size",
    "attn_logit_softcapping",
    "dual_chunk_attention_config",
    "final_logit_softcapping",
    "index_topk",
    "layer_types",
    "mlp_bias",
    "per_layer_config",
    "rope_interleaved",
    "sliding_window",
    "use_bidirectional_attention",
    "use_mrope",
)
# The names of GELU's tanh approximation. Plain `gelu` is a different function.
TanhGelu = Literal[
    "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"
]


def without_unused_window(written: dict[str, Any]) -> dict[str, Any]:
    """Copy a config without the window that it states but turns off."""
    is_off = written.get("use_sliding_window") is False
    return written | ({"sliding_window": None} if is_off else {})


def text_config_of(written: dict[str, Any]) -> dict[str, Any]:
    """Return the text model's config, from that of a checkpoint that can also see."""
    if not isinstance(text := written.get("text_config") or {}, dict):
        raise ValueError(f"text_config is {text!r}")
    shared = "dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings"
    return text | {name: written[name] for name in shared if written.get(name) is not None}


def text_tensor_name(stored: str, vision_modules: tuple[str, ...]) -> str | None:
    """Name a tensor of such a checkpoint as the text model alone would, or return `None`."""
    if stored.removeprefix("model.").partition(".")[0] in vision_modules:
        return None
    own = re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", stored)
    return own.replace("model.lm_head.", "lm_head.")


class ModelConfig(BaseModel):
    """The part of `config.json` that every family has. A family's subclass adds its own."""

    model_config = ConfigDict(strict=True)

    ARCHITECTURE: ClassVar[str]
    FITS_FLOAT16: ClassVar[bool] = True

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    max_position_embeddings: PositiveInt = 2048
    eos_token_id: int | list[int] | None
    tie_word_embeddings: bool
    dtype: str | None = None
    torch_dtype: str | None = None  # the older name of `dtype`

    @classmethod
    def from_dict(cls, written: dict[str, Any]) -> Self:
        """Raises `ValueError`, with one line that names the setting."""
        try:
            return cls.model_validate(written)
        except ValidationError as error:
            first = error.errors()[0]
            what = f"{first['loc'][0]} is {first['input']!r}: " if first["loc"] else ""
            raise ValueError(what + first["msg"].removeprefix("Value error, ")) from error

    @classmethod
    def from_file(cls, written: dict[str, Any]) -> Self:
        """Read a whole `config.json`, and refuse options that this family would ignore."""
        config = cls.from_dict(written)
        config.refuse_unsupported(written, cls.ARCHITECTURE)
        return config

    def refuse_unsupported(self, written: dict[str, Any], architecture: str) -> None:
        options = without_unused_window(written)
        kinds = options.get("layer_types")
        lists_no_window = isinstance(kinds, list) and all(k == "full_attention" for k in kinds)
        if lists_no_window and not any(self.shape.windows):
            options["layer_types"] = None
        for name in CONSEQUENTIAL:
            if options.get(name) and name not in type(self).model_fields:
                raise ValueError(f"{name} is not supported in {architecture}")
        if options.get("is_causal") is False:
            raise ValueError("is_causal is false, and only causal models are supported")

    @property
    @abstractmethod
    def shape(self) -> AttentionShape: ...

    @property
    def context(self) -> int:
        return self.max_position_embeddings

    @property
    def mtp(self) -> MtpSpec | None:
        """The multi-token prediction layer that its checkpoints may have."""
        return None

    def tensor_name(self, stored: str) -> str | None:
        """Return the name that layers read a stored tensor by, or `None` to skip the tensor."""
        return stored
