"""The families, the experts and FP8 checkpoints on the real kernels."""

from contextlib import contextmanager

import pytest
import torch

from tests.support.comparisons import compare
from tests.support.fp8_checkpoints import quantize
from tests.support.model_paths import (
    check_experts,
    check_family,
    check_fp8_checkpoint,
    check_fp8_linear,
)
from tests.support.models import FAMILIES
from workers.backends.selection import select_backend
from workers.config import Share, WorkerConfig
from workers.models.loading import ModelSource

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.timeout(1800),  # the first run compiles FlashInfer's kernels
]

MIXTURES = "mixtral", "qwen3-moe"


@pytest.fixture
def backend_in(tiny):
    def make(dtype):
        config = WorkerConfig(model=tiny("mistral"), device="cuda", dtype=dtype)
        shape = ModelSource(config).shape
        backend = select_backend(config, Share(), shape, torch.float32, fits_float16=True)
        assert "FlashInfer" in backend.kernels
        return backend

    return make


@pytest.mark.parametrize("model", FAMILIES)
def test_a_family_matches_transformers_across_the_split(make_rig, model):
    rig = make_rig(model, device="cuda", dtype="float32")
    compare(rig)
    assert rig.d.status.kv_bytes_received > 0


@pytest.mark.parametrize("model", FAMILIES)
def test_a_family_prefills_and_then_decodes_in_graphs(tiny, backend_in, model):
    check_family(tiny(model), backend_in("bfloat16"))


@pytest.mark.parametrize("model", MIXTURES)
def test_so_do_mixtures_with_no_grouped_kernel(tiny, backend_in, model):
    check_family(tiny(model), backend_in("float16"))


@pytest.mark.parametrize("model", ["qwen3", "gemma2", "gemma3"])
def test_flashinfer_matches_transformers_across_the_split(make_rig, model):
    compare(make_rig(model, device="cuda", dtype="bfloat16"))


@pytest.mark.parametrize(
    ("dtype", "fp8"),
    [("float16", None), ("bfloat16", None), ("bfloat16", "static"), ("bfloat16", "dynamic")],
)
def test_experts(backend_in, dtype, fp8):
    backend = backend_in(dtype)
    if fp8 and not backend.has_fp8_experts:
        pytest.skip("needs compute capability 9")
    check_experts(backend, fp8)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("is_static", [True, False])
def test_a_scaled_product(backend_in, is_static, dtype):
    backend = backend_in(dtype)
    if not backend.has_fp8_linear:
        pytest.skip("needs compute capability 8.9")
    check_fp8_linear(backend, is_static)


@pytest.mark.parametrize(
    ("weights", "inputs"), [("tensor", "static"), ("channel", "dynamic"), ("channel", None)]
)
@pytest.mark.parametrize("model", ["qwen2", *MIXTURES])
def test_an_fp8_checkpoint(tiny, tmp_path, backend_in, model, weights, inputs):
    check_fp8_checkpoint(quantize(tiny(model), tmp_path, weights, inputs), backend_in("bfloat16"))


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("is_fp8", [False, True])
def test_experts_never_make_the_host_wait(tiny, tmp_path, backend_in, is_fp8):
    folder = quantize(tiny("qwen3-moe"), tmp_path).folder if is_fp8 else tiny("qwen3-moe")
    model, _ = ModelSource(WorkerConfig(model=str(folder))).load(backend_in("bfloat16"))
    is_grouped = torch.cuda.get_device_capability()[0] in (9, 10)
    tokens = torch.arange(500 if is_grouped else 256, device="cuda") % 256

    def step():
        model.logits(model.forward(tokens, tokens, lambda _, qkv: qkv[:, :256].contiguous()))

    step()  # which loads the kernels
    with no_waiting():
        step()
