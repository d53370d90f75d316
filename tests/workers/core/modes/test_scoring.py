"""Each item's scores are those that it would have alone."""

import pytest
import torch

from tests.support.models import CONTEXT, prompt_of
from tests.support.reference import TOLERANCE, reference_scores
from workers.protocol.requests import ScoreRequest

pytestmark = pytest.mark.slow

LABELS = [3, 200, 3, 77]


def score(rig, query, items, **options):
    return rig.submit(query, 1, kind=ScoreRequest, items=items, labels=LABELS, **options)


def check(rig, *runs):
    rig.finish(*runs)
    for run in runs:
        ours = torch.tensor([sample.alternatives for sample in run.samples[0]])[..., 1]
        expected = reference_scores(rig.model, run.request.prompt.tokens, run.request.items, LABELS)
        torch.testing.assert_close(ours, expected, atol=TOLERANCE, rtol=0)
    return runs[0]


@pytest.mark.parametrize(("model", "depth"), [("neo-24", 1), ("neo-8", 2), ("llama3", 2)])
def test_together_singly_reversed_and_warm(make_rig, model, depth):
    rig = make_rig(model, depth=depth, max_batch_tokens=64)
    items = [prompt_of(length) for length in (1, 5, 20, 30, 5)]
    for length in 1, 16, 23, 50:
        query = prompt_of(length, "query")
        assert check(rig, score(rig, query, items)).cached_tokens == 0
        assert check(rig, score(rig, query, items[::-1])).cached_tokens == (length - 1) // 16 * 16
        check(rig, *(score(rig, query, [item]) for item in items))
        # Nothing that was written under the items' mask may be found by a prompt.
        packed = query + [token for item in items for token in item]
        assert rig.same(packed, 3).cached_tokens == length // 16 * 16
    rig.assert_clean()


def test_a_cached_query_and_its_items_take_one_step_on_one_worker(make_rig):
    rig, query = make_rig(max_batch_tokens=512), prompt_of(300)
    rig.same(query, 2)
    rig.until(lambda: rig.blocks_in_use() == 0)
    before, layers = rig.p.status, rig.p._backend.layers_run
    check(rig, score(rig, query, [prompt_of(5, seed) for seed in range(100)]))
    assert rig.p._backend.layers_run - layers == 4
    assert rig.p.status.prefilled_tokens - before.prefilled_tokens == 12 + 500
    assert (rig.p.status.kv_bytes_sent, rig.p.status.generated_tokens) == (before.kv_bytes_sent, 0)


def test_more_item_tokens_than_a_step_the_context_or_the_pool_beside_streams(make_rig, tiny):
    rig = make_rig(prefill=None, kv_cache_tokens=400, draft_model=tiny("neo-40"))
    streams = [rig.submit(prompt_of(10, seed), 50) for seed in range(2)]
    items = [prompt_of(length, seed) for seed in range(6) for length in (3, 100, 7, 31)]
    assert sum(map(len, items)) > CONTEXT
    check(rig, score(rig, prompt_of(60), items))
    rig.assert_same(*streams)
    rig.assert_clean()


def test_items_that_end_at_the_context_limit(make_rig):
    rig = make_rig(prefill=None)
    check(rig, score(rig, prompt_of(CONTEXT - 5), [prompt_of(5, seed) for seed in range(9)]))


def test_scoring_goes_on_from_the_next_item_after_a_death(make_rig):
    rig = make_rig()
    run = score(rig, prompt_of(40), [prompt_of(8, seed) for seed in range(200)])
    rig.until(lambda: len(run.samples[0]) >= 20)
    rig.kill(rig.p)
    check(rig, run)
    assert 0 < rig.d.status.prefilled_tokens <= 40 + 180 * 8


@pytest.mark.parametrize("item_tokens", [1, 4, 100])
@pytest.mark.parametrize("prefill", [None, ()], ids=["colocated", "split"])
def test_a_request_that_comes_after_long_scorings_does_not_wait_for_them(
    make_rig, prefill, item_tokens
):
    rig = make_rig(prefill=prefill, max_batch_tokens=64)
    items = [prompt_of(item_tokens)] * (100_000 // item_tokens)
    scorings = [score(rig, prompt_of(40), items) for _ in range(3)]
    rig.until(lambda: scorings[0].samples[0])
    rig.same(prompt_of(100), 2)
    assert not any(run.done for run in scorings)


def test_a_scoring_reports_its_items_as_short_prompts(make_rig):
    rig = make_rig(prefill=None)
    run = score(rig, prompt_of(40), [prompt_of(4)] * 10_000)
    rig.until(lambda: run.samples[0])
    load = rig.d.core._load()
    assert 39_000 < load.queued_tokens < 40_000
    assert load.queued_pairs == load.queued_tokens * 42
