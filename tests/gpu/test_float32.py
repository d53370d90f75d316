"""Whole engines in float32, where PyTorch has every kernel and the tolerance is tight."""

import json
import re

import pytest
import torch

from tests.support.bans import check_bans
from tests.support.comparisons import (
    compare,
    compare_after_restart,
    compare_restored_and_fetched,
    mixed_traffic,
)
from tests.support.echoes import check_echoes, echo
from tests.support.late_masks import make_masks_late
from tests.support.models import EOS, FAMILIES, prompt_of
from workers.runner.parallel.rank import cuda_major

# These two add no kernel to those of the others, and `test_models.py` has them.
SPLIT_FAMILIES = [name for name in FAMILIES if name not in ("glm4-moe", "minimax-m2")]


@pytest.mark.parametrize("model", ["neo-24", "llama3", "llama-odd-heads", *SPLIT_FAMILIES])
def test_matches_transformers_across_the_split(make_rig, model):
    rig = make_rig(model)
    assert (rig.d.info.device, rig.d.info.kernels) == ("cuda", "PyTorch")
    compare(rig)
    assert rig.d.status.kv_bytes_received > 0


def test_restored_and_fetched_kv_matches_transformers(make_rig):
    rig = make_rig(kv_cache_tokens=512, host_cache_gib=0.01)
    pools = rig.d._host_memory._host.values()
    assert pools and all(pool.is_pinned() for pool in pools), "the host tier is not page-locked"
    compare_restored_and_fetched(rig)


def test_a_restart_with_a_disk_tier_changes_no_hit(make_rig, disk):
    rig = make_rig(prefill=None, **disk)
    buffers = rig.d._host_memory.staging.values()
    assert buffers and all(own.is_pinned() for own in buffers), "the buffers are not page-locked"
    compare_after_restart(rig, **disk)


def test_a_drained_stream_migrates_and_its_workers_prefixes_follow(make_rig):
    rig, prompt = make_rig(prefill=None), prompt_of(100, "earlier")
    rig.finish(rig.submit(prompt, 1))
    run = rig.submit(prompt_of(100), 60)
    rig.until(lambda: run.samples)
    successor = rig.add("decode")
    rig.d.drain()
    rig.until(lambda: rig.d.core.drained)
    rig.assert_same(run)
    assert successor.status.generated_tokens and successor.status.prefilled_tokens < 32
    assert rig.same(prompt).cached_tokens == 96


def test_one_engine_under_preemption(make_rig):
    rig = make_rig(prefill=None, kv_cache_tokens=256)
    rig.assert_same(*mixed_traffic(rig))
    assert rig.d.status.preemptions > 0


def test_a_seed_gives_the_same_stream_as_on_cpu(make_rig, monkeypatch):
    # A card's machine may have only NIXL's build for its own CUDA.
    major = cuda_major(torch.device("cuda"))
    monkeypatch.setattr("workers.runner.parallel.rank.cuda_major", lambda _: major)
    sampling = {"temperature": 1.0, "top_p": 0.9, "seed": 3, "repetition_penalty": 1.2}
    rigs = [make_rig(device=device, prefill=None) for device in ("cpu", "cuda")]
    on_cpu, on_gpu = (rig.same(prompt_of(40), 40, sampling=sampling) for rig in rigs)
    assert on_cpu.tokens() == on_gpu.tokens()


def test_a_prompts_logprobs(make_rig):
    rig = make_rig(prefill=None)
    check_echoes(rig, *(echo(rig, prompt_of(length)) for length in (2, 17, 99)))


def test_a_grammar_holds_with_two_steps_in_flight_and_late_masks(make_rig, monkeypatch):
    late_masks = make_masks_late(monkeypatch)
    rig, pattern = make_rig(), "[a-c]{10}-[0-9]{5}"
    grammar = json.dumps({"grammars": [{"lark_grammar": f"start: /{pattern}/"}]})
    options = {"grammar": grammar, "stop_tokens": frozenset([EOS])}
    runs = [
        rig.submit(prompt_of(40, seed), 30, sampling={"temperature": 1, "seed": seed}, **options)
        for seed in range(3)
    ]
    rig.assert_same(*runs, rig.submit(prompt_of(20), 30))
    for *text, last in (run.tokens() for run in runs):
        assert re.fullmatch(pattern, bytes(text).decode()) and last == EOS
    assert late_masks


def test_no_grammar_has_to_wait_for_the_vocabulary(make_rig):
    assert make_rig(prefill=None).d._grammars._server._running


def test_bad_words_and_allowed_tokens_hold_with_two_steps_in_flight(make_rig):
    check_bans(make_rig(prefill=None))
