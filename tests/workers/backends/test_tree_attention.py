import pytest
import torch

from tests.support.tree_attention import (
    STEPS,
    Bench,
    compare_after_rejected_drafts,
    compare_alternating,
)
from workers.backends.cpu.backend import CpuBackend
from workers.backends.cpu.native.backend import NativeBackend
from workers.backends.torch import attention as torch_attention
from workers.config.settings import WorkerConfig
from workers.models.loading.model_source import ModelSource


@pytest.fixture
def make_bench(tiny):
    def make(kernels, model, block_size=16, dtype=torch.float32):
        if kernels == "plain":
            backend = CpuBackend(dtype, 1)
        else:
            shape = ModelSource(WorkerConfig(model=tiny(model))).shape
            backend = NativeBackend(dtype, 1, shape, block_size)
        return Bench(tiny(model), backend, block_size)

    return make


every_backend = pytest.mark.parametrize("kernels", ["plain", "native"])


@every_backend
@pytest.mark.parametrize("model", ["neo-8", "neo-24", "llama3"])
@pytest.mark.parametrize("step", STEPS)
def test_each_node_matches_transformers_on_its_path(make_bench, kernels, model, step):
    make_bench(kernels, model).compare(STEPS[step])


@every_backend
@pytest.mark.parametrize("block_size", [1, 5, 64])
def test_other_block_sizes(make_bench, kernels, block_size):
    make_bench(kernels, "neo-8", block_size).compare(STEPS["everything"] + STEPS["a deep tree"])


@pytest.mark.parametrize("model", ["neo-8", "llama3", "llama-odd-heads"])
def test_the_native_kernel_in_bfloat16(make_bench, model):
    make_bench("native", model, dtype=torch.bfloat16).compare(STEPS["drafts"] + STEPS["chains"])
    make_bench("native", model, dtype=torch.bfloat16).compare(STEPS["everything"])


def test_short_chunks_gather_no_pages(make_bench, monkeypatch):
    bench = make_bench("native", "neo-8")
    chunks, texts = bench.prepare(STEPS["drafts"] + STEPS["chains"])
    monkeypatch.delattr(torch_attention, "scaled_dot_product_attention")
    bench.check(chunks, texts, bench.run(chunks))


def test_no_call_has_more_scores_than_the_bound(make_bench, monkeypatch):
    attention, scores = torch_attention.scaled_dot_product_attention, []

    def counting(q, k, *args, **options):
        scores.append(q.shape[2] * k.shape[2])
        return attention(q, k, *args, **options)

    monkeypatch.setattr(torch_attention, "scaled_dot_product_attention", counting)
    monkeypatch.setattr(torch_attention, "MAX_SCORES", 4000)
    make_bench("plain", "neo-24", block_size=1).compare(STEPS["everything"] + STEPS["many items"])
    assert 2000 < max(scores) <= 4000


@every_backend
@pytest.mark.parametrize("model", ["neo-8", "llama3"])
def test_rejected_drafts_leave_no_trace(make_bench, kernels, model):
    compare_after_rejected_drafts(make_bench(kernels, model))


@every_backend
@pytest.mark.parametrize("draft", ["llama3", "llama-odd-heads"])
def test_two_models_alternate_and_one_takes_vectors(make_bench, tiny, kernels, draft):
    target = make_bench(kernels, "neo-24")
    compare_alternating(target, Bench(tiny(draft), target.backend, vectors=True))
