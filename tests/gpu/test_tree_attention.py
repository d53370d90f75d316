"""The same comparisons of trees as on the CPU, through the CUDA back ends."""

import pytest

from tests.gpu.backends import cuda_backend
from tests.gpu.waits import no_waits
from tests.support.tree_attention import (
    STEPS,
    Bench,
    compare_after_rejected_drafts,
    compare_alternating,
)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("model", ["neo-8", "neo-24", "llama3"])
def test_each_node_matches_transformers_with_no_sync(tiny, model, dtype):
    bench = Bench(tiny(model), cuda_backend(dtype))
    bench.warm_up()
    for name, sequences in STEPS.items():
        print(name)  # which a failure shows
        bench.reset()
        chunks, texts = bench.prepare(sequences)
        bench.backend.download([])()
        with no_waits():
            hidden = bench.run(chunks)
        bench.check(chunks, texts, hidden)


@pytest.mark.parametrize("block_size", [1, 5, 64])
def test_other_block_sizes(tiny, block_size):
    bench = Bench(tiny("neo-8"), cuda_backend("float16"), block_size)
    bench.compare(STEPS["everything"] + STEPS["a deep tree"])


@pytest.mark.parametrize("model", ["neo-8", "llama3"])
def test_rejected_drafts_leave_no_trace(tiny, model):
    compare_after_rejected_drafts(Bench(tiny(model), cuda_backend("float16")))


@pytest.mark.parametrize("draft", ["llama3", "llama-odd-heads"])
def test_two_models_alternate_and_one_takes_vectors(tiny, draft):
    target = Bench(tiny("neo-24"), cuda_backend("float16"))
    compare_alternating(target, Bench(tiny(draft), target.backend, vectors=True))


def test_vectors_go_through_a_graph(tiny, replays):
    bench = Bench(tiny("llama3"), cuda_backend("float16"), vectors=True)
    bench.compare([(n, n - 1, None) for n in (5, 17, 40)])
    assert len(replays) == 1
