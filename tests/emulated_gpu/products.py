"""Matrix products as tensor cores compute them: summed in float32, and rounded once."""

import torch

from tests.emulated_gpu.card import Violation, card

aten = torch.ops.aten


def _in_float32(operator):
    """Also far quicker than 16 bits, on a CPU that has no instructions for them."""

    def widen(value):
        return value.float() if torch.is_tensor(value) and value.itemsize == 2 else value

    def product(*arguments, **options):
        if len({x.dtype for x in arguments[:2]}) > 1 or not arguments[0].is_floating_point():
            raise TypeError("cuBLAS multiplies floating-point matrices of one dtype")
        return operator(*map(widen, arguments), **options)

    return product


def _scaled_mm(a, b, a_scales, b_scales, bias=None, result_scale=None, *precision):
    assert bias is None and result_scale is None, "not emulated"
    return a.float() @ b.float() * a_scales * b_scales


def _scaled_grouped_mm(a, b, a_scales, b_scales, ends, bias=None, result_scale=None, *precision):
    assert bias is None and result_scale is None, "not emulated"
    return aten._grouped_mm(a.float(), b.float() * b_scales[:, None], ends) * a_scales[:, None]


_PLAIN = aten.linear, aten.matmul, aten.mm, aten.addmm, aten.bmm, aten._grouped_mm
KERNELS = {packet.default: _in_float32(packet.default) for packet in _PLAIN} | {
    aten._scaled_mm.default: _scaled_mm,
    aten._scaled_grouped_mm.default: _scaled_grouped_mm,
}


def check_capability(operator):
    if operator is aten._scaled_mm.default and card.capability < (8, 9):
        raise Violation("an FP8 product needs compute capability 8.9")
    if operator is aten._scaled_grouped_mm.default and card.capability[0] != 9:
        raise Violation("a grouped FP8 product needs compute capability 9")


def groups_on_host(a):
    """Whether `grouped_mm` would fetch its offsets, and loop over the groups."""
    return a.dtype != torch.bfloat16 or card.capability[0] not in (9, 10)
