"""A layer's experts, whose weights are stacked as `[expert, output, input]`."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from workers.backends.fp8 import Fp8Weight, Matrix, scaled_grouped_product

# From `[token, width]` and each token's experts, `[token, choice]`, to `[token, choice, width]`.
Experts = Callable[[Tensor, Tensor], Tensor]


def grouped_experts(gate_up: Matrix, down: Matrix, gate: Callable[[Tensor], Tensor]) -> Experts:
    """Rows are sorted by expert, and no size depends on which were chosen."""
    stack = down.values if isinstance(down, Fp8Weight) else down
    ids = torch.arange(len(stack), device=stack.device)

    def run(x: Tensor, chosen: Tensor) -> Tensor:
        experts, order = chosen.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, ids, right=True, out_int32=True)
        inner = gate(_product(x[order // chosen.shape[1]], gate_up, experts, ends))
        out = _product(inner, down, experts, ends)
        return torch.empty_like(out).index_copy_(0, order, out).view(*chosen.shape, -1)

    return run


def dense_experts(gate_up: Tensor, down: Tensor, gate: Callable[[Tensor], Tensor]) -> Experts:
    """Every expert takes every row, which for few rows costs only the reading of the weights."""

    def run(x: Tensor, chosen: Tensor) -> Tensor:
        rows = len(x)
        inner = gate(functional.linear(x, gate_up.flatten(0, 1)).view(rows * len(down), -1))
        out = torch.bmm(inner.view(rows, len(down), -1).transpose(0, 1), down.mT)
        return out[chosen, torch.arange(rows, device=x.device)[:, None]]

    return run


def _product(x: Tensor, weight: Matrix, experts: Tensor, ends: Tensor) -> Tensor:
    if isinstance(weight, Fp8Weight):
        return scaled_grouped_product(x, weight, experts, ends)
    return functional.grouped_mm(x, weight.mT, offs=ends)
