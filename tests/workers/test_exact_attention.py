"""Soft caps and large heads, on every back end that runs without a GPU."""

import pytest
import torch

from tests.support.exact_attention import DECODES, MIXED, WINDOWS, compare_with_exact
from workers.backends.attention import AttentionShape
from workers.backends.cpu import CpuBackend
from workers.backends.native.backend import NativeBackend

BACKENDS = [
    ("plain", torch.float32),
    ("plain", torch.bfloat16),
    ("native", torch.float32),
    ("native", torch.bfloat16),
    ("FlashInfer", torch.float16),
]


@pytest.fixture
def compare(monkeypatch):
    def compare(kernels, dtype, shape):
        if kernels == "plain":
            backend = CpuBackend(dtype, 1)
        elif kernels == "native":
            backend = NativeBackend(dtype, 2, shape, 16)
        else:
            pytest.importorskip("flashinfer", reason="`make test` installs FlashInfer's Python")
            if torch.cuda.is_available():
                pytest.skip("tests/gpu runs the real kernels")
            from tests.support import flashinfer_dry_run as dry_run

            dry_run.install(monkeypatch)
            backend = dry_run.flashinfer_backend.FlashInferBackend(torch.device("cpu"), dtype)
        for sequences in DECODES, MIXED:
            compare_with_exact(backend, shape, sequences)

    return compare


@pytest.mark.parametrize(("kernels", "dtype"), BACKENDS, ids=str)
def test_scores_are_capped_with_trees_and_windows(compare, kernels, dtype):
    compare(kernels, dtype, AttentionShape(6, 2, 64, 0.11, WINDOWS, soft_cap=5.0))


def test_a_cap_far_above_the_scores_costs_no_precision(compare):
    compare("native", torch.float32, AttentionShape(2, 2, 8, 0.3, WINDOWS, soft_cap=1e4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_native_kernels_at_the_largest_head_and_group(compare, dtype):
    compare("native", dtype, AttentionShape(16, 1, 256, 1 / 16, WINDOWS, soft_cap=50.0))
