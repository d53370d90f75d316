"""CUDA's kernels for FP8 weights. They quantize their inputs to FP8 as well."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max
MIN_SCALE = 1e-12  # a row of zeros must not be divided by zero


class Fp8Weight(NamedTuple):
    """A matrix in FP8 with its scales. In a stack of experts, each has a leading dimension."""

    values: Tensor  # [output, input]
    scales: Tensor  # [output], in float32
    input_scale: Tensor | None  # [1], in float32. Without it, each row of input finds its own.


def scaled_linear(weight: Fp8Weight, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    values, scales = weight.values.T, weight.scales[None]

    def linear(x: Tensor) -> Tensor:
        rows, row_scales = _quantize(x, weight.input_scale)
        # With a scale for each row, bfloat16 is the one result that every card gives.
        out = torch._scaled_mm(rows, values, row_scales, scales, out_dtype=torch.bfloat16)
        return out.to(x.dtype) if bias is None else out.to(x.dtype).add_(bias)

    return linear


def scaled_grouped_linear(weight: Fp8Weight, x: Tensor, expert_ids: Tensor, ends: Tensor) -> Tensor:
    static_scale = None if weight.input_scale is None else weight.input_scale[expert_ids]
    rows, row_scales = _quantize(x, static_scale)
    return torch._scaled_grouped_mm(
        rows, weight.values.mT, row_scales[:, 0], weight.scales, ends, out_dtype=torch.bfloat16
    )


def _quantize(x: Tensor, static_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the rows in FP8, and a column of their scales."""
    if static_scale is None:
        peaks = torch.linalg.vector_norm(x, torch.inf, -1, keepdim=True, dtype=torch.float32)
        scales = peaks.div_(LARGEST).clamp_(min=MIN_SCALE)
    else:
        scales = static_scale.expand(len(x), 1).contiguous()
    return (x / scales).clamp_(-LARGEST, LARGEST).to(FP8), scales
