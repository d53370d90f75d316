"""FlashInfer 0.7.8's own Python, on CPU tensors, with PyTorch in place of what it would compile.

This checks our calls, dtypes and index arithmetic. It says nothing of the kernels themselves.
"""

from collections import Counter
from functools import partial
from types import SimpleNamespace
from unittest import mock

import flashinfer
import torch
from torch.nn import functional

from tests.support.flashinfer_dry_attention import mask_modes, paged_attention
from workers.backends import flashinfer_backend, graphs

products = Counter()  # the calls of each FP8 product


def pin_memory(tensor):
    tensor.uploaded = True  # here the copy to the device that follows returns this very tensor
    return tensor


def rmsnorm(out, x, weight, eps, _, gemma=False):
    assert x.dim() in ((2,) if gemma else (2, 3)) and x.stride(-1) == out.stride(-1) == 1
    assert x.dtype == out.dtype == weight.dtype
    out.copy_(functional.rms_norm(x.float(), weight.shape, weight.float() + gemma, eps))


def fused_add_rmsnorm(x, residual, weight, eps, _, gemma=False):
    assert x.dim() == 2 and x.dtype == residual.dtype
    rmsnorm(x, residual.add_(x), weight, eps, _, gemma)


def and_mul(activation, out, gate_up, *_):
    assert gate_up.is_contiguous()
    gate, up = gate_up.float().chunk(2, -1)
    out.copy_(activation(gate) * up)


def rope(q, k, q_out, k_out, table, positions, interleave):
    assert table.dtype == torch.float32 and not interleave and q.shape[-1] in (64, 128, 256, 512)
    cos, sin = table[positions, None].chunk(2, -1)
    for x, out in (q, q_out), (k, k_out):
        first, second = x.float().chunk(2, -1)
        out.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))


def as_on_cuda(product, *arguments, **options):
    """For tensors without data, PyTorch checks the layouts and dtypes that CUDA's kernel needs."""
    bare = (
        torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in arguments
    )
    products[product.__name__] += 1
    return product(*bare, **options)


def scaled_mm(product, a, b, a_scales, b_scales, out_dtype):
    as_on_cuda(product, a, b, a_scales, b_scales, out_dtype=out_dtype)
    return (a.float() @ b.float() * a_scales * b_scales).to(out_dtype)


def scaled_grouped_mm(product, a, b, a_scales, b_scales, ends, out_dtype):
    as_on_cuda(product, a, b, a_scales, b_scales, ends, out_dtype=out_dtype)
    out = functional.grouped_mm(a.float(), b.float() * b_scales[:, None], offs=ends)
    return (out * a_scales[:, None]).to(out_dtype)


class Recorder:
    """Like a graph, a replay gives its result in the same tensor, and spoils those of its pool."""

    replays = 0

    def __init__(self):
        self._results = []

    def capture(self, work):
        result = work()
        self._results.append(result)

        def replay():
            Recorder.replays += 1
            fresh = work().clone()
            for spoilt in self._results:
                spoilt.fill_(torch.nan)
            return result.copy_(fresh)

        return replay


def install(monkeypatch, capability=(9, 0)):
    """From now on, engines are built on the FlashInfer back end."""
    kernels = SimpleNamespace(
        plan=lambda *_: [0] * 15,
        paged_run=paged_attention,
        ragged_run=None,
        fused_add_rmsnorm=fused_add_rmsnorm,
        rmsnorm=rmsnorm,
        gemma_rmsnorm=partial(rmsnorm, gemma=True),
        gemma_fused_add_rmsnorm=partial(fused_add_rmsnorm, gemma=True),
        silu_and_mul=partial(and_mul, functional.silu),
        gelu_tanh_and_mul=partial(and_mul, partial(functional.gelu, approximate="tanh")),
        apply_rope_pos_ids_cos_sin_cache=rope,
    )
    spec = mock.Mock(build_and_load=lambda: kernels)
    with torch.device("meta"):  # whose first use notes for good which function `torch.empty` is
        torch.empty(0)
    empty = torch.empty
    patches = {
        "torch.empty": lambda *size, pin_memory=False, **options: empty(*size, **options),
        "torch.Tensor.pin_memory": pin_memory,
        "torch._scaled_mm": partial(scaled_mm, torch._scaled_mm),
        "torch._scaled_grouped_mm": partial(scaled_grouped_mm, torch._scaled_grouped_mm),
        "torch.cuda.Event": mock.MagicMock(),
        "torch.cuda.Stream": mock.MagicMock(),
        "torch.cuda.device": mock.MagicMock(),
        "torch.cuda.current_stream": mock.MagicMock(),
        "torch.cuda.get_device_capability": lambda _: capability,
        "flashinfer.decode.get_compute_capability": lambda _: (9, 0),
        "flashinfer.prefill._gen_batch_prefill_primary_module": lambda *_: spec,
        "flashinfer.prefill._gen_batch_prefill_independent_paged_module": lambda *_: spec,
        "flashinfer.norm.get_norm_module": lambda: kernels,
        "flashinfer.rope.get_rope_module": lambda: kernels,
        "flashinfer.activation.get_act_and_mul_module": lambda _: kernels,
        "workers.assembly.select_backend": _backend,
    }
    for target, value in patches.items():
        monkeypatch.setattr(target, value)
    monkeypatch.setattr(flashinfer_backend, "WORKSPACE_BYTES", 1 << 20)
    monkeypatch.setattr(flashinfer_backend, "BATCH_SIZES", graphs.BATCH_SIZES[:4])
    monkeypatch.setattr(flashinfer_backend, "GraphRecorder", Recorder)
    monkeypatch.setattr(Recorder, "replays", 0)
    mask_modes.clear()
    products.clear()
    assert flashinfer.__version__ == "0.7.8", "the patches name its private functions"


def _backend(config, *_):
    return flashinfer_backend.FlashInferBackend(torch.device("cpu"), getattr(torch, config.dtype))
