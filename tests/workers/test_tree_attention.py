import pytest
import torch

from tests.support import flashinfer_dry_attention as dry_attention
from tests.support.models import prompt_of
from tests.support.tree_attention import DRAFTS, STEPS, Bench, compare_alternating
from workers.backends import torch_attention
from workers.backends.cpu import CpuBackend
from workers.backends.native.backend import NativeBackend
from workers.config import WorkerConfig
from workers.models.loading import ModelSource
from workers.scheduling.tree import Tree


@pytest.fixture
def dry_run(monkeypatch):
    pytest.importorskip("flashinfer", reason="`make test` installs FlashInfer's Python")
    if torch.cuda.is_available():
        pytest.skip("tests/gpu runs the real kernels")
    from tests.support import flashinfer_dry_run

    flashinfer_dry_run.install(monkeypatch)
    return flashinfer_dry_run


@pytest.fixture
def make_bench(request, tiny):
    def make(kernels, model, block_size=16, dtype=torch.float32):
        if kernels == "plain":
            backend = CpuBackend(dtype, 1)
        elif kernels == "native":
            shape = ModelSource(WorkerConfig(model=tiny(model))).shape
            backend = NativeBackend(dtype, 1, shape, block_size)
        else:
            module = request.getfixturevalue("dry_run").flashinfer_backend
            backend = module.FlashInferBackend(torch.device("cpu"), torch.float16)
        return Bench(tiny(model), backend, block_size)

    return make


every_backend = pytest.mark.parametrize("kernels", ["plain", "native", "FlashInfer"])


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
    bench, text = make_bench(kernels, model), prompt_of(28)
    table = bench.allocate(32)
    bench.run([bench.chunk(table, text[:20] + prompt_of(len(DRAFTS)), 0, DRAFTS)])
    for start, end, tree in (20, 21, None), (21, 24, None), (24, 27, Tree.of_paths([1, 2])):
        chunks = [bench.chunk(table, text[:end], start, tree)]
        bench.check(chunks, [text[:end]], bench.run(chunks))


@every_backend
@pytest.mark.parametrize("draft", ["llama3", "llama-odd-heads"])
def test_two_models_alternate_and_one_takes_vectors(make_bench, tiny, kernels, draft):
    target = make_bench(kernels, "neo-24")
    compare_alternating(target, Bench(tiny(draft), target.backend, vectors=True))


@pytest.mark.parametrize(
    ("model", "step", "modes"),
    [
        ("llama3", "chains", ["CAUSAL"]),
        ("llama3", "items", ["MULTI_ITEM"]),
        ("llama3", "drafts", ["CUSTOM"]),
        ("llama3", "everything", ["MULTI_ITEM", "CUSTOM"]),
        ("neo-8", "items", ["MULTI_ITEM", "CUSTOM"]),
    ],
)
def test_flashinfer_takes_the_cheapest_mode_and_no_new_module(
    make_bench, dry_run, model, step, modes
):
    modules = dry_run.flashinfer.prefill.get_batch_prefill_module
    modules.cache_clear()
    bench = make_bench("FlashInfer", model)
    bench.run([bench.store.scratch_chunk(2)])
    built = modules.cache_info().misses
    chunks, _ = bench.prepare(STEPS[step])
    dry_attention.mask_modes.clear()
    bench.run(chunks)
    assert dry_attention.mask_modes == {getattr(dry_attention, mode) for mode in modes}
    assert modules.cache_info().misses == built > 0


def test_vectors_go_through_a_graph(make_bench, dry_run, tiny):
    bench = Bench(tiny("llama3"), make_bench("FlashInfer", "llama3").backend, vectors=True)
    bench.compare([(n, n - 1, None) for n in (5, 17, 40)])
    assert dry_run.Recorder.replays == 1
