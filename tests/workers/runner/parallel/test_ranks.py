"""Tensor parallelism, with real Gloo and NIXL, and the ranks as threads."""

import pytest

from tests.support.comparisons import (
    compare,
    compare_drafts_beams_and_scores,
    compare_restored_and_fetched,
)
from tests.support.models import prompt_of
from workers.engine.engine import EngineFailed


def widths(prefill, decode):
    return {"prefill": {"tp_size": prefill}, "decode": {"tp_size": decode}}


@pytest.mark.parametrize(("prefill", "decode"), [(2, 2), (1, 2), (2, 1)])
@pytest.mark.parametrize("model", ["neo-24", "gemma3", "qwen3-moe"])
def test_any_two_widths_match_transformers(make_rig, model, prefill, decode):
    rig = make_rig(model, **widths(prefill, decode))
    forked = {"temperature": 1.0, "seed": 1}
    runs = [rig.submit(prompt_of(100), 20), rig.submit(prompt_of(41), n=2, sampling=forked)]
    rig.assert_same(*runs)
    # Each choice computes its prompt's last token where it decodes.
    assert (rig.p.status.prefilled_tokens, rig.d.status.prefilled_tokens) == (139, 3)
    assert rig.same(prompt_of(100)).cached_tokens == 96
    rig.until(lambda: rig.blocks_in_use() == 0)


@pytest.mark.parametrize(("prefill", "decode", "copies"), [(6, 1, 1), (2, 6, 3)])
def test_ranks_may_outnumber_kv_heads(make_rig, prefill, decode, copies):
    rig = make_rig("llama3", **widths(prefill, decode))
    rig.same(prompt_of(33), 3)
    assert rig.d.status.prefilled_tokens == 1
    assert rig.d.status.kv_bytes_received == copies * 32 * sum(rig.d.info.token_bytes.values())


def test_mixed_traffic_with_two_steps_in_flight(make_rig):
    compare(make_rig("llama", tp_size=2, depth=2, kv_cache_tokens=256))


@pytest.mark.parametrize("proposer", ["model", "eagle3", "medusa"])
def test_drafts_beams_and_scores(make_rig, draft_of, proposer):
    settings = {"dtype": "bfloat16", "draft_model": draft_of[proposer]}
    compare_drafts_beams_and_scores(make_rig(**widths(1, 2), **settings))


def test_the_drafts_kv_goes_from_leader_to_leader(make_rig, draft_of):
    rig = make_rig(tp_size=2, draft_model=draft_of["self"])
    rig.same(prompt_of(60), 20)
    assert rig.d.status.accepted_draft_tokens == rig.d.status.draft_tokens > 0


def test_each_rank_saves_restores_and_lends_its_own_heads(make_rig):
    compare_restored_and_fetched(make_rig(**widths(1, 2), kv_cache_tokens=512, host_cache_gib=0.01))


def test_pins_end_only_when_every_ranks_part_has(make_rig):
    rig = make_rig(**widths(2, 1), kv_cache_tokens=256)
    held = rig.hold_writes(rank=1)
    run = rig.submit(prompt_of(90))
    rig.until(lambda: rig.p.status.prefilled_tokens == 89 and len(held.writes) == 3)
    pinned = [pool.pinned for pool in rig.p.status.pools]
    rig.finish(*(rig.submit_on(rig.p, prompt_of(100, seed), 1) for seed in range(4)))
    assert [pool.pinned for pool in rig.p.status.pools] == pinned and all(pinned)
    assert not run.samples
    held.release()
    rig.assert_same(run)
    assert rig.d.status.prefilled_tokens == 1
    rig.assert_clean()


def test_the_failure_of_one_ranks_part_ends_in_a_recompute(make_rig):
    rig = make_rig(tp_size=2)
    held, run = rig.hold_writes(rank=1), rig.submit(prompt_of(90))
    rig.until(lambda: held.writes)
    held.release(agent_metadata=b"no such agent")
    rig.assert_same(run)
    assert rig.d.status.prefilled_tokens == 90
    rig.until(lambda: rig.blocks_in_use() == 0)


def test_a_worker_ends_with_any_of_its_ranks(make_rig):
    rig = make_rig(prefill=None, tp_size=2)
    rig.d._followers[0].close()
    with pytest.raises(EngineFailed, match="rank 1 was lost"):
        rig.until(lambda: False)


def test_a_rank_that_is_told_to_stop_drains_its_worker(make_rig):
    rig = make_rig(prefill=None, tp_size=2)
    run = rig.submit(prompt_of(20), 30)
    rig.until(lambda: run.samples)
    rig.d.followers[0].drain()
    rig.until(lambda: rig.d.core.drained)
    rig.assert_same(run)
