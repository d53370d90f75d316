"""The same comparisons of trees as on CPU, with the real kernels."""

from contextlib import contextmanager

import pytest
import torch

from tests.support.tree_attention import STEPS, Bench, compare_alternating
from workers.backends.multi_arange import multi_arange
from workers.backends.selection import select_backend
from workers.config import Share, WorkerConfig
from workers.models.loading import ModelSource

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.timeout(1800),  # the first run compiles FlashInfer's kernels
]


def bench_on_gpu(folder, dtype):
    config = WorkerConfig(model=folder, device="cuda", dtype=dtype)
    source = ModelSource(config)
    backend = select_backend(config, Share(), source.shape, source.stored_dtype, fits_float16=True)
    assert ("FlashInfer" in backend.kernels) == (dtype != "float32")
    return Bench(folder, backend)


@contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("model", ["neo-8", "neo-24", "llama3"])
@pytest.mark.parametrize("step", STEPS)
def test_each_node_matches_transformers_with_no_sync(tiny, model, dtype, step):
    bench = bench_on_gpu(tiny(model), dtype)
    bench.run([bench.store.scratch_chunk(2)])
    chunks, texts = bench.prepare(STEPS[step])
    with no_sync():
        hidden = bench.run(chunks)
    bench.check(chunks, texts, hidden)


@pytest.mark.parametrize("draft", ["llama3", "llama-odd-heads"])
def test_two_models_alternate_and_one_takes_vectors(tiny, draft):
    target = bench_on_gpu(tiny("neo-24"), "float16")
    compare_alternating(target, Bench(tiny(draft), target.backend, vectors=True))


def test_multi_arange_does_not_sync_when_given_the_length():
    starts, ends, steps = torch.tensor([[0, 5, 9], [3, 5, 4], [1, 1, -2]], device="cuda")
    with no_sync():
        stepped, plain = multi_arange(starts, ends, steps, 6), multi_arange(starts, ends, None, 3)
    assert stepped.is_cuda and stepped.tolist() == [0, 1, 2, 9, 7, 5]
    assert plain.tolist() == [0, 1, 2]
