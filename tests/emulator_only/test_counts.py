"""What the host asks of the device in a step, counted."""

import pytest

from tests.emulated_gpu.card import card
from tests.gpu.backends import gpu_rig
from tests.support.comparisons import assert_matches
from tests.support.models import prompt_of
from workers.backends.cuda import triton_attention
from workers.protocol.requests import BeamRequest

COPIES = {"upload", "download", "copy_"}
GREEDY = {"logprobs": None}
SAMPLED = GREEDY | {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1}


def colocated(make_rig, model, **options):
    rig = gpu_rig(make_rig, model, prefill=None, dtype="bfloat16", **options)
    for pool in rig.d.core.scheduler.pools.values():
        del pool.allocate  # the rig's, which launches a kernel to poison each block
    return rig


def steady_ticks(rig, runs):
    """For each tick in which all the runs decode: its step, its activity, and its earlier syncs."""
    rig.until(lambda: all(len(run.tokens()) > 1 for run in runs))
    launch, launched, ticks = rig.d._runner.launch, [], []

    def noting_launch(step):
        result = launch(step)
        launched.append((step, card.activity.syncs))
        return result

    rig.d._runner.launch = noting_launch
    for _ in range(4):
        activity = card.new_activity()
        launched.clear()
        rig.d.tick()
        assert launched, "a tick waited for a result, and launched nothing"
        ticks.append((*launched[0], activity))
    return ticks


@pytest.mark.parametrize("proposer", [None, "self", "eagle3", "medusa"])
def test_a_step_is_graphs_and_copies_and_has_one_sync_after_the_next_launch(
    make_rig, draft_of, proposer
):
    rig = colocated(make_rig, "neo-24", draft_model=draft_of.get(proposer))
    for sampling in GREEDY, SAMPLED, SAMPLED | {"logprobs": 0}, {"logprobs": 5}:
        runs = [rig.submit(prompt_of(9, seed), 44, sampling=sampling) for seed in range(2)]
        for step, syncs_before_launch, activity in steady_ticks(rig, runs):
            assert bool(step.drafts) == bool(proposer)
            assert set(activity.launches) - COPIES == {"graph"}
            assert (syncs_before_launch, activity.syncs) == (0, 1)
        for run in runs:
            rig.dispatcher.abort(run.request.id)
        rig.until(lambda: not rig.blocks_in_use())


def test_a_step_that_verifies_ngrams_is_graphs_and_copies(make_rig):
    rig = colocated(make_rig, "llama3", draft_model="ngram")
    launch, launches = rig.d._runner.launch, set()

    def noting_launch(step):
        activity = card.new_activity()
        result = launch(step)
        launches.update(activity.launches if step.drafts else ())
        return result

    rig.d._runner.launch = noting_launch
    rig.finish(rig.submit(prompt_of(4), 60, sampling=GREEDY))
    assert launches - COPIES == {"graph"}


@pytest.mark.parametrize("proposer", ["model", "eagle3"])
def test_a_search_and_its_trees_are_graphs_and_copies(make_rig, draft_of, proposer):
    rig = colocated(make_rig, "neo-24", draft_model=draft_of[proposer], draft_branches=3)
    runs = [rig.submit(prompt_of(9, seed), 44, sampling=SAMPLED) for seed in range(2)]
    launch, has_trees = rig.d._runner.launch, False
    rig.until(lambda: all(len(run.tokens()) > 1 for run in runs))

    def counting_launch(step):
        nonlocal has_trees
        activity = card.new_activity()
        result = launch(step)
        assert set(activity.launches) - COPIES == {"graph"}
        assert activity.syncs <= (4 if step.search else 0)
        has_trees |= bool(step.batch and step.batch.trees)
        return result

    rig.d._runner.launch = counting_launch
    rig.until(lambda: len(runs[0].tokens()) > 12)
    assert has_trees


def test_a_step_of_beams_launches_no_more_for_more_copies(make_rig):
    rig, launches = colocated(make_rig, "llama3"), {}
    launch = rig.d._runner.launch

    def counting_launch(step):
        activity = card.new_activity()
        result = launch(step)
        for pairs in step.batch.copies.values():
            launches[pairs.shape[1]] = activity.launches.total()
        return result

    rig.d._runner.launch = counting_launch
    rig.finish(rig.submit(prompt_of(9), 7, kind=BeamRequest, n=8, sampling=GREEDY))
    assert len(launches) > 1 and len(set(launches.values())) == 1


def test_a_small_mixed_step_replays_its_forward_pass(make_rig):
    rig = colocated(make_rig, "llama3")
    first = rig.submit(prompt_of(5), 12, sampling=GREEDY)
    rig.until(lambda: first.samples[0])
    activity, second = card.new_activity(), rig.submit(prompt_of(25, seed=1), sampling=GREEDY)
    rig.finish(first, second)
    assert activity.kernels["attention_kernel"] == len(rig.d._runner.target.store.layers)
    assert set(activity.launches) - COPIES == {"graph", "index"}  # which picks the sampled rows


def test_without_its_attention_a_worker_waits_for_drafts(make_rig, draft_of, monkeypatch, caplog):
    monkeypatch.setattr(triton_attention, "NO_WINDOW", 20)
    rig = colocated(make_rig, "neo-24", draft_model=draft_of["self"])
    assert "the attention for drafts differs from its reference" in caplog.text
    activity = card.new_activity()
    assert_matches(rig, [rig.submit(prompt_of(20), 12, sampling={"logprobs": 20})])
    assert rig.d.status.accepted_draft_tokens and not activity.kernels["attention_kernel"]
