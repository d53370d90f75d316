"""Quantizing a layer's input to FP8 in one Triton kernel. `backends/fp8.py` has the reference."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.backends import fp8

BLOCK, WARPS = tl.constexpr(4096), 8
LARGEST, MIN_SCALE = tl.constexpr(fp8.LARGEST), tl.constexpr(fp8.MIN_SCALE)


def triton_quantize(x: Tensor, static_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    values = x.new_empty(x.shape, dtype=fp8.FP8)
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    quantize_kernel[(len(x),)](
        x,
        x.shape[1],
        scales if static_scale is None else static_scale,
        int(static_scale is not None and static_scale.numel() > 1),
        values,
        scales,
        IS_STATIC=static_scale is not None,
        num_warps=WARPS,
    )
    return values, scales


@triton.jit(do_not_specialize=["static_scale", "static_stride"])
def quantize_kernel(
    x: tl.tensor,
    width: tl.tensor,
    static_scale: tl.tensor,
    static_stride: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    IS_STATIC: tl.constexpr,
) -> None:
    """One program for each row. `values` and `scales` are the result."""
    row = tl.program_id(0).to(tl.int64)
    if IS_STATIC:
        scale = tl.load(static_scale + row * static_stride)
    else:
        peaks = tl.full([BLOCK], 0, tl.float32)
        for start in range(0, width, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            part = tl.load(x + row * width + ids, ids < width, 0.0).to(tl.float32)
            peaks = tl.maximum(peaks, tl.abs(part))
        scale = tl.maximum(tl.max(peaks, 0) / LARGEST, MIN_SCALE)
    tl.store(scales + row, scale)
    for start in range(0, width, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        part = tl.load(x + row * width + ids, ids < width, 0.0).to(tl.float32) / scale
        part = tl.minimum(tl.maximum(part, -LARGEST), LARGEST)
        tl.store(values + row * width + ids, part.to(tl.float8e4nv), ids < width)
