"""The dry run of what tests/gpu/test_models.py runs on a GPU."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

pytest.importorskip("flashinfer", reason="`make test` installs FlashInfer's Python")

from tests.support import flashinfer_dry_run
from tests.support.fp8_checkpoints import quantize
from tests.support.model_paths import (
    DECODED,
    check_experts,
    check_family,
    check_fp8_checkpoint,
    check_fp8_linear,
)
from tests.support.models import FAMILIES
from workers.backends.flashinfer_backend import FlashInferBackend
from workers.config import WorkerConfig
from workers.models.loading import ModelSource

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs the real kernels")

A100, L40, H100 = (8, 0), (8, 9), (9, 0)


@pytest.fixture
def backend_on(monkeypatch):
    def make(card, dtype=torch.bfloat16):
        flashinfer_dry_run.install(monkeypatch, card)
        return FlashInferBackend(torch.device("cpu"), dtype)

    return make


@pytest.mark.parametrize("model", FAMILIES)
def test_a_family_prefills_and_then_decodes_in_graphs(tiny, backend_on, model):
    check_family(tiny(model), backend_on(H100))
    assert flashinfer_dry_run.Recorder.replays == DECODED


@pytest.mark.parametrize(
    ("card", "fp8"), [(A100, None), (H100, None), (H100, "static"), (H100, "dynamic")]
)
def test_experts(backend_on, card, fp8):
    check_experts(backend_on(card), fp8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_static", [True, False])
def test_a_scaled_product(backend_on, is_static, dtype):
    check_fp8_linear(backend_on(H100, dtype), is_static)


@pytest.mark.parametrize(
    ("model", "weights", "inputs", "card", "products"),
    [
        ("qwen2", "tensor", "static", L40, {"_scaled_mm"}),
        ("qwen2", "channel", None, H100, set()),
        ("mixtral", "channel", "dynamic", A100, set()),
        ("mixtral", "channel", "dynamic", L40, {"_scaled_mm"}),
        ("mixtral", "tensor", "static", H100, {"_scaled_mm", "_scaled_grouped_mm"}),
        ("qwen3-moe", "channel", "dynamic", H100, {"_scaled_mm", "_scaled_grouped_mm"}),
    ],
)
def test_a_checkpoint_stays_in_fp8_where_the_card_can_multiply_it(
    tiny, tmp_path, backend_on, model, weights, inputs, card, products
):
    quantized = quantize(tiny(model), tmp_path, weights, inputs)
    check_fp8_checkpoint(quantized, backend_on(card))
    assert flashinfer_dry_run.products.keys() == products


@pytest.mark.parametrize(
    ("card", "dtype", "is_fp8"),
    [(H100, torch.bfloat16, False), (H100, torch.bfloat16, True), (H100, torch.float16, False)],
)
def test_experts_never_make_the_host_wait(
    tiny, tmp_path, backend_on, monkeypatch, card, dtype, is_fp8
):
    """Fake tensors have no values to wait for, and their `grouped_mm` is as strict as CUDA's."""
    real = {name: getattr(torch, name) for name in ("_scaled_mm", "_scaled_grouped_mm")}
    backend = backend_on(card, dtype)
    for name, product in real.items():
        monkeypatch.setattr(torch, name, product)
    folder = quantize(tiny("qwen3-moe"), tmp_path).folder if is_fp8 else tiny("qwen3-moe")
    model, _ = ModelSource(WorkerConfig(model=str(folder))).load(backend)
    with FakeTensorMode(allow_non_fake_inputs=True):
        tokens = torch.zeros(8, dtype=torch.int64)
        hidden = model.forward(tokens, tokens, lambda _, qkv: qkv[:, :256].contiguous())
        assert model.logits(hidden).shape == (8, 260)
