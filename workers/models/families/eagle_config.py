"""The config of an EAGLE-3 head, as EAGLE, SpecForge or `speculators` writes it."""

from dataclasses import replace
from typing import Any

from workers.config.errors import StartupError
from workers.models.families.llama import LlamaConfig
from workers.models.families.model_config import without_unused_window
from workers.models.layers.decoder_layer import LayerSpec

TAPS = "eagle_aux_hidden_state_layer_ids"
# Options that the forward pass would ignore, and the value that it assumes for each.
ASSUMED = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_mtp_layernorm": False,
    "norm_before_fc": False,
    "fc_norm": False,
    "norm_output": False,
    "parallel_drafting": False,
    "logit_scale": 1,
    "sliding_window": None,
    "spec_config": None,
    "quantization_config": None,
}


class EagleConfig:
    """The sizes of an EAGLE-3 head, and its taps: the target's layers whose inputs it reads."""

    def __init__(self, written: dict[str, Any], target_layers: int) -> None:
        try:
            given = dict(written.get("eagle_config") or {})
            nested = {name: value for name, value in given.items() if value is not None}
            options = written | (written.get("transformer_layer_config") or {}) | nested
            _check_assumptions(without_unused_window(options))
            layer = written.get("transformer_layer_config", written)
            self.llama = LlamaConfig.from_dict(layer | nested)
            self.llama.refuse_unsupported(options, "EAGLE-3")
        except (TypeError, ValueError) as error:
            raise StartupError(f"cannot use its config.json: {error}") from error
        self.shape = self.llama.shape
        self.target_hidden_size: int = options.get("target_hidden_size") or self.llama.hidden_size
        self.draft_vocab_size: int = options.get("draft_vocab_size") or self.llama.vocab_size
        if self.draft_vocab_size not in range(1, self.llama.vocab_size + 1):
            raise StartupError(f"draft_vocab_size {self.draft_vocab_size!r} is out of range")
        is_speculators = "speculators_model_type" in written
        self.norm_before_residual = bool(options.get("norm_before_residual", is_speculators))
        # SpecForge nests its ids, which name layers by their output. Elsewhere it is by the input.
        # A head that means the other still gives right answers, but fewer drafts are accepted.
        ids, shift = (nested[TAPS], 1) if nested.get(TAPS) else (written.get(TAPS), 0)
        self.taps = _taps(ids, shift, target_layers)

    @property
    def layer(self) -> LayerSpec:
        """A Llama layer whose attention reads an embedding and a hidden state side by side."""
        mixer = replace(self.llama.mixer(0), input_size=2 * self.llama.hidden_size)
        return replace(self.llama.layer(0), mixer=mixer)


def _check_assumptions(options: dict[str, Any]) -> None:
    for name, assumed in ASSUMED.items():
        if options.get(name) not in (None, assumed):
            raise ValueError(f"{name} {options[name]!r} is not supported in EAGLE-3")


def _taps(ids: object, shift: int, layers: int) -> tuple[int, ...]:
    if not ids:
        if not 2 < layers // 2 < layers - 3:
            raise StartupError(f"it needs {TAPS}, as the target has only {layers} layers")
        return 2, layers // 2, layers - 3
    allowed = range(-shift, layers - shift)
    if not isinstance(ids, list) or ids != [layer for layer in allowed if layer in ids]:
        raise StartupError(f"{TAPS} is {ids}, and must rise and stay below {allowed.stop}")
    return tuple(layer + shift for layer in ids)
