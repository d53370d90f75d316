"""Streams that migrate with their KV, and caches that are warmed, on real engines."""

import pytest

from tests.support.models import prompt_of

pytestmark = pytest.mark.slow

BLOCK = 16
LONG = {"kv_cache_tokens": 2048, "max_batch_tokens": 512}


def streaming(rig, prompt, tokens, **options):
    run = rig.submit_on(rig.d, prompt, tokens, may_migrate=True, **options)
    rig.until(lambda: len(run.samples[0]) > 2 * BLOCK)
    return run


def drain(rig, engine):
    engine.drain()
    rig.until(lambda: engine.core.drained)
    rig.kill(engine)


@pytest.mark.parametrize(
    ("model", "source", "target"),
    [
        ("llama", {}, {}),
        ("neo-24", {"depth": 2}, {"tp_size": 2}),
        ("qwen3-next", {"depth": 2}, {}),
        ("deepseek-v3", {}, {}),
        ("llama", {"draft_model": "ngram", "draft_tokens": 1}, {"draft_model": "ngram"}),
    ],
)
def test_a_drained_stream_has_under_two_blocks_recomputed(make_rig, model, source, target):
    rig = make_rig(model, prefill=None, decode=source, **LONG)
    successor = rig.add("decode", **LONG, **target)
    run = streaming(rig, prompt_of(300), 150)
    drain(rig, rig.d)
    rig.assert_same(run)
    assert successor.status.generated_tokens and successor.status.prefilled_tokens < 2 * BLOCK
    assert rig.d.status.generated_tokens + successor.status.generated_tokens == 150
    assert rig.dispatcher.stats.counts.migrations == rig.dispatcher.stats.counts.handovers == 1
    rig.until(lambda: rig.blocks_in_use() == 0)


@pytest.mark.parametrize("model", ["llama", "qwen3-next"])
def test_a_stream_goes_on_decoding_while_its_blocks_are_copied(make_rig, model):
    rig = make_rig(model, prefill=None)
    successor, rig.p = rig.add("decode"), rig.d
    run, held = streaming(rig, prompt_of(5), 200), rig.hold_writes()
    rig.d.drain()
    rig.until(lambda: held.writes and len(run.samples[0]) > 100)
    assert not successor.status.generated_tokens
    held.release()
    rig.assert_same(run)
    assert successor.status.generated_tokens and successor.status.prefilled_tokens < 2 * BLOCK


@pytest.mark.parametrize("fault", ["failed write", "source killed", "target killed", "other block"])
def test_a_migration_that_fails_loses_nothing(make_rig, monkeypatch, fault):
    monkeypatch.setattr("workers.engine.engine.is_alive_on_this_host", lambda _: False)
    rig = make_rig("llama", prefill=None)
    target, rig.p = rig.add("decode", block_size=8 if fault == "other block" else BLOCK), rig.d
    run, held = streaming(rig, prompt_of(100), 300), rig.hold_writes()
    rig.d.drain()
    if fault != "other block":
        rig.until(lambda: held.writes)
    if fault == "failed write":
        held.release(agent_metadata=b"no such agent")
    elif fault != "other block":
        rig.kill(rig.d if fault == "source killed" else target)
    rig.assert_same(run)
    assert rig.dispatcher.stats.counts.migrations == 0
    # After a failed write, the stream starts afresh, and its router has the prefix fetched again.
    assert (target.status.prefilled_tokens > 100) == (fault in ("source killed", "other block"))


def test_a_request_does_not_wait_for_the_offer_of_a_warming(make_rig):
    rig, prompts = make_rig("llama", prefill=None), [prompt_of(100, i) for i in range(2)]
    rig.finish(*(rig.submit(prompt, 1) for prompt in prompts))
    heir, rig.p = rig.add("decode"), rig.d
    held = rig.hold_writes()
    rig.d.drain()
    rig.until(lambda: held.writes)
    held.holding = False
    run = rig.submit_on(heir, prompts[0], holder=rig.d)
    rig.assert_same(run)
    assert run.cached_tokens == 96


def test_several_choices_take_their_prompt_with_them(make_rig):
    rig = make_rig("llama", prefill=None)
    successor = rig.add("decode")
    run = streaming(rig, prompt_of(300), 80, n=2, sampling={"temperature": 1.0})
    drain(rig, rig.d)
    rig.assert_same(run)
    assert 0 < successor.status.prefilled_tokens < 200


@pytest.mark.parametrize("has_peer", [False, True])
def test_a_stream_migrates_in_place_of_a_preemption(make_rig, has_peer):
    rig = make_rig("llama", prefill=None, kv_cache_tokens=400)
    peer = rig.add("decode") if has_peer else None
    runs = [rig.submit_on(rig.d, prompt_of(100, seed), 200, may_migrate=True) for seed in range(2)]
    rig.assert_same(*runs)
    assert bool(rig.d.status.preemptions) != has_peer
    assert not peer or (peer.status.generated_tokens and peer.status.prefilled_tokens < 2 * BLOCK)


def test_after_a_crash_the_new_worker_takes_what_a_peer_still_has(make_rig):
    rig = make_rig("llama")
    successor = rig.add("decode")
    run = streaming(rig, prompt_of(400), 80, prefill=rig.p)
    rig.dispatcher.router.disaggregate = "never"
    rig.kill(rig.d)
    rig.assert_same(run)
    assert successor.status.kv_bytes_received and successor.status.prefilled_tokens < 80 + BLOCK


@pytest.mark.parametrize("model", ["neo-24", "qwen3-next"])
def test_a_leaving_worker_hands_its_prefixes_on_and_so_does_its_heir(make_rig, model):
    rig, prompts = make_rig(model, prefill=None, **LONG), [prompt_of(100, i) for i in range(3)]
    rig.finish(*(rig.submit(prompt, 1) for prompt in prompts))
    for _ in range(2):
        heir = rig.add("decode", **LONG)
        drain(rig, rig.d)
        rig.d = heir
    assert [rig.same(prompt).cached_tokens for prompt in prompts] == [96] * 3


def test_a_hand_over_takes_the_most_used_first_and_half_of_a_peers_blocks(make_rig):
    rig, prompts = make_rig("llama", prefill=None), [prompt_of(100, i) for i in range(6)]
    for prompt in prompts[0], *prompts[:1], *prompts:
        rig.finish(rig.submit(prompt, 1))
    heir = rig.add("decode", kv_cache_tokens=24 * BLOCK)
    drain(rig, rig.d)
    assert heir.status.pools[0].cached == 12
    assert [rig.same(prompts[i], 1).cached_tokens for i in (0, 5, 1)] == [96, 96, 0]


def test_a_new_worker_fetches_shared_prefixes_and_no_request_waits_for_them(make_rig):
    rig, shared, private = make_rig("llama", prefill=None), prompt_of(96), prompt_of(96, "own")
    for number in range(3):
        rig.finish(rig.submit(shared + prompt_of(20, number), 1))
    rig.finish(rig.submit([*private, 1], 1))
    rig.p = rig.d
    held, new = rig.hold_writes(), rig.add("decode")
    rig.until(lambda: held.writes)
    early = rig.submit_on(new, shared[:40])
    rig.assert_same(early)
    held.release()
    rig.until(lambda: not rig.dispatcher._warming)
    runs = [rig.submit_on(new, [*prompt, 2]) for prompt in (shared, private)]
    rig.assert_same(*runs)
    assert [run.cached_tokens for run in (early, *runs)] == [0, 96, 0]
