"""The `quantization_config` of a checkpoint in compressed-tensors' FP8 format."""

import re
from dataclasses import dataclass
from typing import Any, Literal

Inputs = Literal["static", "dynamic"] | None  # how they get their scales, if they are quantized
_FORMATS = "float-quantized", "naive-quantized"


@dataclass(frozen=True)
class Quantization:
    inputs: Inputs
    targets: list[re.Pattern[str]]
    ignored: list[re.Pattern[str]]

    def covers(self, module: str) -> bool:
        """Only for want of a checkpoint, whose tensors say this themselves."""
        targeted, ignored = (
            any(p.match(module) for p in ps) for ps in (self.targets, self.ignored)
        )
        return targeted and not ignored


def read_quantization(written: Any) -> Quantization:
    """Raises `ValueError`, which names what is not supported."""
    try:
        _expect(written, "quant_method", "compressed-tensors")
        _expect(written, "format", *_FORMATS)
        for name in "kv_cache_scheme", "transform_config", "moe_sparsity_config":
            if written.get(name):
                raise ValueError(f"{name} is not supported")
        _expect(
            written.get("sparsity_config") or {}, "format", None, "dense", of="sparsity_config."
        )
        groups = written["config_groups"].values()
        if len(inputs := {_inputs_of(group) for group in groups}) != 1:
            raise ValueError("config_groups must agree on their input_activations")
        targets = [_pattern(target) for group in groups for target in group["targets"]]
        return Quantization(inputs.pop(), targets, [*map(_pattern, written.get("ignore") or [])])
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"quantization_config is malformed: {error!r}") from error
    except ValueError as error:
        raise ValueError(f"in quantization_config, {error}") from error


def _inputs_of(group: dict[str, Any]) -> Inputs:
    _expect(group, "format", None, *_FORMATS)
    if group.get("output_activations"):
        raise ValueError("output_activations are not supported")
    _expect_fp8(group["weights"], "weights.", "channel")
    _expect(group["weights"], "dynamic", None, False, of="weights.")
    if not (inputs := group.get("input_activations")):
        return None
    _expect_fp8(inputs, "input_activations.", *["token"] * bool(inputs.get("dynamic")))
    return "dynamic" if inputs.get("dynamic") else "static"


def _expect_fp8(scheme: dict[str, Any], of: str, *strategies: str) -> None:
    _expect(scheme, "type", "float", of=of)
    _expect(scheme, "num_bits", None, 8, of=of)
    _expect(scheme, "symmetric", None, True, of=of)
    _expect(scheme, "strategy", None, "tensor", *strategies, of=of)
    _expect(scheme, "group_size", None, -1, of=of)


def _expect(options: dict[str, Any], name: str, *allowed: Any, of: str = "") -> None:
    if options.get(name) not in allowed:
        choices = " or ".join(repr(value) for value in allowed if value is not None)
        raise ValueError(f"{of}{name} {options.get(name)!r} is not supported; {choices} is")


def _pattern(entry: str) -> re.Pattern[str]:
    if entry == "Linear":
        return re.compile("")
    return re.compile(entry[3:] if entry.startswith("re:") else f"{re.escape(entry)}$")
