"""Rotary position tables."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workers.errors import StartupError


def _llama3(frequencies: Tensor, parameters: dict[str, Any]) -> Tensor:
    """Slow the low frequencies by `factor`, keep the high ones, and blend those between."""
    turns = frequencies * (parameters["original_max_position_embeddings"] / (2 * math.pi))
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return torch.lerp(frequencies / parameters["factor"], frequencies, kept)


SCALINGS: dict[str, Callable[[Tensor, dict[str, Any]], Tensor]] = {
    "default": lambda frequencies, _: frequencies,
    "llama3": _llama3,
}


def check_rope(parameters: dict[str, Any]) -> None:
    if parameters["rope_type"] not in SCALINGS:
        raise StartupError(f"rope_type {parameters['rope_type']!r} is not supported")
    if parameters.get("partial_rotary_factor", 1) != 1:
        raise StartupError("partial_rotary_factor is not supported")


def rope_table(parameters: dict[str, Any], head_dim: int, context: int) -> Tensor:
    """For each position, in float32, half a head of cosines and then as many sines."""
    frequencies = 1.0 / parameters["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim)
    frequencies = SCALINGS[parameters["rope_type"]](frequencies, parameters)
    angles = torch.outer(torch.arange(context).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=-1)
