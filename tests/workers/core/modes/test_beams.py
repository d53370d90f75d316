"""Beam search across a real transfer, against a search with no cache and against `transformers`."""

import pytest

from tests.support.beams import assert_best_beams
from tests.support.models import prompt_of
from workers.protocol.requests import BeamRequest

pytestmark = pytest.mark.slow


def search(rig, prompt, max_tokens, width, **options):
    return rig.submit(prompt, max_tokens, kind=BeamRequest, n=width, **options)


def check(rig, *runs):
    rig.finish(*runs)
    for run in runs:
        assert_best_beams(rig.model, run.request, [run.samples[i] for i in range(run.request.n)])


@pytest.mark.parametrize("depth", [1, 2])
def test_widths_and_boundaries(make_rig, depth):
    rig = make_rig(depth=depth, kv_cache_tokens=2048)
    runs = [search(rig, prompt_of(n, w), 12, w) for n in (15, 16, 17, 50) for w in (1, 2, 4, 9)]
    beside = rig.submit(prompt_of(30), 30)
    check(rig, *runs)
    rig.assert_same(beside)
    rig.assert_clean()


@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0])
def test_eos_among_the_first_candidates(make_rig, length_penalty):
    rig, prompt = make_rig(), prompt_of(17)
    first = rig.same(prompt, 4, sampling={"logprobs": 3})
    likeliest = [token for token, _ in first.samples[0][0].alternatives]
    for stops in likeliest[:1], likeliest[1:], first.tokens()[2:]:
        options = {"stop_tokens": frozenset(stops), "length_penalty": length_penalty}
        runs = [search(rig, prompt, 10, width, **options) for width in (2, 4)]
        runs.append(search(rig, prompt, 10, 3, min_tokens=4, **options))
        check(rig, *runs)
        assert length_penalty or "stop" in runs[1].finishes


def test_penalties_and_biases_steer_the_search(make_rig):
    rig, sampling = make_rig(), {"repetition_penalty": 1.5, "logit_bias": {7: 1.5}, "logprobs": 2}
    check(rig, run := search(rig, prompt_of(30), 10, 4, sampling=sampling))
    assert {len(sample.alternatives) for sample in run.samples[3]} == {2}


@pytest.mark.parametrize("penalties", [{}, {"repetition_penalty": 1.5}])
def test_a_search_without_logprobs_finds_the_same_beams(make_rig, penalties):
    rig = make_rig(depth=2)
    checked, bare = (
        [search(rig, prompt_of(30), 24, n, sampling=penalties | {"logprobs": own}) for n in (3, 5)]
        for own in (0, None)
    )
    check(rig, *checked)
    rig.finish(*bare)
    for one, other in zip(checked, bare, strict=True):
        assert all(one.tokens(choice) == other.tokens(choice) for choice in range(one.request.n))


def test_the_prompt_is_prefilled_sent_and_held_once(make_rig):
    rig = make_rig()
    rig.same(prompt_of(100, "alone"), 1)
    rig.until(lambda: rig.blocks_in_use() == 0)
    sent, most_held = rig.p.status.kv_bytes_sent, 0
    run = search(rig, prompt_of(100), 8, 9)
    while not run.done:
        rig.tick()
        most_held = max(most_held, rig.d.status.pools[0].held)
    check(rig, run)
    assert (rig.p.status.prefilled_tokens, rig.d.status.prefilled_tokens) == (198, 2)
    assert rig.p.status.kv_bytes_sent == 2 * sent
    assert 6 + 2 <= most_held <= 6 + 9


def test_beams_wider_than_a_step_and_beside_drafts(make_rig, tiny):
    rig = make_rig(max_batch_tokens=6, draft_model=tiny("neo-24"))
    beside = rig.submit(prompt_of(20), 60)
    check(rig, search(rig, prompt_of(30), 6, 9))
    rig.assert_same(beside)
    assert rig.d.status.accepted_draft_tokens > 0


def depth_reached(rig):
    leads = [group.lead for group in rig.d.core.scheduler.running]
    return max((len(lead.tokens) - lead.prompt_tokens for lead in leads), default=0)


def test_a_search_cancelled_midway_leaves_nothing(make_rig):
    rig = make_rig(depth=2)
    run = search(rig, prompt_of(17), 200, 4)
    rig.until(lambda: depth_reached(rig) > 5 and not rig.dispatcher.unstarted[0])
    rig.dispatcher.abort(run.request.id)
    rig.assert_clean()
    assert not run.samples


def test_a_search_restarts_after_preemption_and_after_a_death(make_rig):
    rig = make_rig(kv_cache_tokens=320)
    runs = [search(rig, prompt_of(20, seed), 40, 4) for seed in range(4)]
    check(rig, *runs)
    assert 0 < rig.d.status.preemptions < 10
    run = search(rig, prompt_of(40), 20, 4)
    rig.until(lambda: depth_reached(rig) > 5)
    rig.kill(rig.d)
    check(rig, run)
