"""KV fetched from a peer or restored from host memory, with real engines and real NIXL."""

from unittest import mock

import pytest

from tests.support.comparisons import compare_restored_and_fetched
from tests.support.models import prompt_of
from workers.config.errors import StartupError
from workers.core.cache.block_table import BlockTable
from workers.engine.engine import EngineFailed

pytestmark = pytest.mark.slow

TIERED = {"kv_cache_tokens": 512, "host_cache_gib": 0.01}


@pytest.mark.parametrize("model", ["neo-24", "llama"])
def test_restored_and_fetched_kv_matches_transformers(make_rig, model):
    compare_restored_and_fetched(make_rig(model, **TIERED))


def test_without_the_host_tier_those_prompts_are_recomputed(make_rig):
    with pytest.raises(AssertionError, match=r"\(0, 0\) == \(96, 96\)"):
        compare_restored_and_fetched(make_rig("llama", kv_cache_tokens=256))


def test_a_prefill_worker_fetches_the_last_answer_from_the_decode_worker(make_rig):
    rig, question = make_rig("neo-40"), prompt_of(50)
    answer = rig.same(question, 47).tokens()
    prompt = question + answer + prompt_of(40)
    run = rig.submit_on(rig.d, prompt, prefill=rig.p, holder=rig.d)
    rig.assert_same(run)
    assert run.cached_tokens == 96 and rig.p.status.prefilled_tokens == 49 + 40
    assert rig.p.status.kv_bytes_received == rig.d.status.kv_bytes_sent > 0
    rig.assert_clean()


@pytest.mark.parametrize("fault", ["evicted", "failed write", "killed", "other weights", "abort"])
def test_a_failed_fetch_is_a_recompute(make_rig, monkeypatch, fault):
    monkeypatch.setattr(
        "workers.engine.engine.is_alive_on_this_host", lambda _: False
    )  # it is this process
    rig = make_rig(prefill={"random_weights": fault == "other weights"})
    prompt = prompt_of(100)
    if fault != "evicted":
        rig.finish(rig.submit_on(rig.p, prompt))
    held = rig.hold_writes()
    run = rig.submit_on(rig.d, prompt, holder=rig.p)
    if fault in ("failed write", "killed", "abort"):
        rig.until(lambda: held.writes)
    if fault == "killed":
        rig.kill(rig.p)
    elif fault == "abort":
        rig.dispatcher.abort(run.request.id)
        run = rig.submit_on(rig.d, prompt)
        rig.finish(run)
        held.release()
    else:
        held.release(agent_metadata=b"no such agent")
    rig.assert_same(run)
    assert (run.cached_tokens, rig.d.status.prefilled_tokens) == (0, 100)
    rig.until(lambda: rig.blocks_in_use() == 0)


def test_a_peer_sends_at_once_though_prompts_are_queued_there(make_rig):
    rig, prompt = make_rig(kv_cache_tokens=4096), prompt_of(100)
    rig.finish(rig.submit_on(rig.p, prompt, 1))
    queued = [rig.submit_on(rig.p, prompt_of(400, seed), 1) for seed in range(6)]
    held = rig.hold_writes()
    run = rig.submit_on(rig.d, prompt, holder=rig.p)
    while not held.writes:  # only one step, then until its messages have been answered
        rig.until(lambda: rig.p.core._sender.has_pins or rig.p._inbox)
        rig.paused = {rig.p}
        rig.until(lambda: held.writes or rig.p._inbox)
        rig.p.tick()
    assert not queued[-1].samples
    rig.paused = set()
    held.release()
    rig.assert_same(run)
    assert run.cached_tokens == 96


def test_steps_go_on_while_a_copy_to_the_host_is_stuck_and_that_copy_is_not_trusted(make_rig):
    rig, stuck = make_rig(prefill=None, kv_cache_tokens=256, host_cache_gib=0.01), []
    start, rig.d._host_memory.start = rig.d._host_memory.start, stuck.append
    prompts = [prompt_of(100, seed) for seed in range(5)]
    for prompt in prompts:
        rig.same(prompt, 1)
    assert stuck
    rig.d._host_memory.start = start
    for copy in stuck:
        start(copy)
    rig.until(lambda: rig.blocks_in_use() == 0)
    assert rig.same(prompts[0]).cached_tokens == 0
    rig.assert_clean()


def test_a_preempted_request_comes_back_from_the_host(make_rig):
    prefilled = []
    for gib in 0, 0.01:
        rig = make_rig("llama", prefill=None, kv_cache_tokens=400, host_cache_gib=gib)
        rig.assert_same(*(rig.submit(prompt_of(100, seed), 250) for seed in range(2)))
        assert rig.d.status.preemptions > 0
        prefilled.append(rig.d.status.prefilled_tokens)
    assert prefilled[1] < prefilled[0]


def test_a_failed_copy_ends_the_worker(make_rig, monkeypatch):
    rig = make_rig(prefill=None, kv_cache_tokens=128, host_cache_gib=0.01)
    monkeypatch.setattr(rig.d._backend, "copy_in_background", lambda *_: 1 / 0)
    with pytest.raises(EngineFailed, match="host memory"):
        rig.same(prompt_of(120), 2)
        rig.until(lambda: False)


@pytest.mark.parametrize(("gib", "cause"), [(1e6, "GiB free"), (1e-9, "one block takes")])
def test_a_host_tier_that_cannot_be_is_refused(make_rig, gib, cause):
    with pytest.raises(StartupError, match=f"host_cache_gib .* {cause}"):
        make_rig(prefill=None, host_cache_gib=gib)


def test_workers_measure_their_pace_and_the_router_hears_of_it(make_rig):
    rig = make_rig(uses_latency=True)
    rig.same(prompt_of(100))
    p, d = (rig.dispatcher.router.workers[engine.info.address] for engine in rig.engines)
    rig.until(lambda: p.latency.prefill and p.latency.link and d.latency.decode)
    assert (
        sum(p.latency.prefill) > 0
        and sum(p.latency.link) > 0
        and not (d.latency.link or p.latency.restore)
    )


def test_both_workers_hear_that_a_conversation_goes_on_though_its_blocks_have_gone(make_rig):
    rig, first = make_rig("llama", kv_cache_tokens=256), prompt_of(100)
    rig.same(first)
    rig.assert_clean()
    run = rig.submit(first + prompt_of(40), 50)
    heard = {}
    while len(heard) < 2:
        rig.tick()
        for engine in rig.engines:
            for group in engine.core.scheduler.running:
                heard[engine] = group.lead.tables["target"].seen_tokens
    rig.assert_same(run)
    assert run.cached_tokens == 0 and list(heard.values()) == [96, 96]


@pytest.mark.parametrize("source", ["peer", "host"])
def test_a_burst_on_one_prefix_copies_it_once(make_rig, monkeypatch, source):
    rig, system = make_rig("llama", kv_cache_tokens=1024, host_cache_gib=0.01), prompt_of(96)
    rig.finish(rig.submit_on(rig.p if source == "peer" else rig.d, system, 1))
    for seed in range(5):
        rig.finish(rig.submit_on(rig.d, prompt_of(250, seed), 1))
        rig.until(lambda: rig.blocks_in_use() == 0)
    reserve = mock.create_autospec(BlockTable.reserve, side_effect=BlockTable.reserve)
    monkeypatch.setattr(BlockTable, "reserve", reserve)
    holder = rig.p if source == "peer" else None
    rig.paused = {rig.d}
    runs = [rig.submit_on(rig.d, system + prompt_of(9, seed), holder=holder) for seed in range(6)]
    rig.until(lambda: len(rig.d._inbox) >= 6)
    rig.paused = set()
    rig.assert_same(*runs)
    assert reserve.call_count == 1 and {run.cached_tokens for run in runs} == {96}


def test_a_split_request_does_not_wait_behind_local_prefills_for_the_host_tier(make_rig):
    rig = make_rig("llama", kv_cache_tokens=4096, host_cache_gib=0.01)
    local = [rig.submit_on(rig.d, prompt_of(400, seed), 1) for seed in range(6)]
    split = rig.submit_on(rig.d, prompt_of(40), prefill=rig.p)
    rig.paused = {rig.d}
    rig.until(lambda: len(rig.d._inbox) >= 7)
    rig.d.tick()
    assert len(rig.d.core._inbound.pending) == 1
    rig.paused = set()
    rig.assert_same(split, *local)


def test_a_prefix_that_is_in_use_is_lent_from_a_full_pool(make_rig):
    rig, prompt = make_rig("llama", prefill={"kv_cache_tokens": 512}), prompt_of(300)
    stream = rig.submit_on(rig.p, prompt, 200)
    rig.until(lambda: stream.samples)
    rig.paused = {rig.p}
    run = rig.submit_on(rig.d, prompt, holder=rig.p)
    rig.until(lambda: rig.p._inbox)
    rig.paused = set()
    rig.assert_same(run, stream)
    assert run.cached_tokens == 288
