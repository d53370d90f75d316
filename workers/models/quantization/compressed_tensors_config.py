"""The `quantization_config` of a checkpoint in compressed-tensors' FP8 format."""

import re
from dataclasses import dataclass
from typing import Any, Literal, Self

from workers.models.quantization.options import expect_option

# Whether the inputs' scales are stored or found for each token. `None` leaves inputs unquantized.
ActivationScheme = Literal["static", "dynamic"] | None
_FORMATS = "float-quantized", "naive-quantized"


@dataclass(frozen=True)
class CompressedTensorsConfig:
    """Which modules are in FP8, and how their inputs are quantized."""

    activation_scheme: ActivationScheme
    targets: list[re.Pattern[str]]
    ignored: list[re.Pattern[str]]

    @classmethod
    def from_dict(cls, written: dict[str, Any]) -> Self:
        """Raises `ValueError`, which names what is not supported."""
        expect_option(written, "format", *_FORMATS)
        for name in "kv_cache_scheme", "transform_config", "moe_sparsity_config":
            if written.get(name):
                raise ValueError(f"{name} is not supported")
        sparsity = written.get("sparsity_config") or {}
        expect_option(sparsity, "format", None, "dense", prefix="sparsity_config.")
        groups = written["config_groups"].values()
        schemes = {_activation_scheme(group) for group in groups}
        if len(schemes) != 1:
            raise ValueError("config_groups must agree on their input_activations")
        targets = [_pattern(target) for group in groups for target in group["targets"]]
        ignored = [_pattern(entry) for entry in written.get("ignore") or []]
        return cls(schemes.pop(), targets, ignored)

    def covers(self, module: str) -> bool:
        is_target = any(pattern.match(module) for pattern in self.targets)
        return is_target and not any(pattern.match(module) for pattern in self.ignored)


def _activation_scheme(group: dict[str, Any]) -> ActivationScheme:
    expect_option(group, "format", None, *_FORMATS)
    if group.get("output_activations"):
        raise ValueError("output_activations are not supported")
    _expect_fp8(group["weights"], "weights.", "tensor", "channel")
    expect_option(group["weights"], "dynamic", None, False, prefix="weights.")
    if not (inputs := group.get("input_activations")):
        return None
    if inputs.get("dynamic"):
        _expect_fp8(inputs, "input_activations.", "tensor", "token")
        return "dynamic"
    _expect_fp8(inputs, "input_activations.", "tensor")
    return "static"


def _expect_fp8(scheme: dict[str, Any], prefix: str, *strategies: str) -> None:
    expect_option(scheme, "type", "float", prefix=prefix)
    expect_option(scheme, "num_bits", None, 8, prefix=prefix)
    expect_option(scheme, "symmetric", None, True, prefix=prefix)
    expect_option(scheme, "strategy", None, *strategies, prefix=prefix)
    expect_option(scheme, "group_size", None, -1, prefix=prefix)


def _pattern(entry: str) -> re.Pattern[str]:
    """An entry is the class `Linear`, a regular expression after `re:`, or a module's name."""
    if entry == "Linear":
        return re.compile("")
    if entry.startswith("re:"):
        return re.compile(entry.removeprefix("re:"))
    return re.compile(f"{re.escape(entry)}$")
