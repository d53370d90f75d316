"""What the FP8 cache must pass on every device."""

import torch
from transformers import DynamicCache

from tests.support.exact_attention import through_e4m3
from tests.support.models import prompt_of

FP8 = {"kv_cache_dtype": "fp8"}
# One token past a whole chunk, so that it is cut alike whether it is split, cached or neither.
LENGTH = 97


def round_the_reference(monkeypatch):
    """From now on, `transformers` keeps its KV in FP8 too."""
    update = DynamicCache.update

    def update_rounded(cache, keys, values, *arguments, **options):
        return update(cache, through_e4m3(keys), through_e4m3(values), *arguments, **options)

    monkeypatch.setattr(DynamicCache, "update", update_rounded)


def samples_of(rig, run):
    rig.finish(run)
    rig.until(lambda: rig.blocks_in_use() == 0)
    assert torch.tensor([sample.logprob for sample in run.samples[0]]).isfinite().all()
    return run.samples[0]


def compare_split_with_unsplit(make_rig, **settings):
    plain, split = make_rig(**settings), make_rig(**settings, **FP8)
    unsplit = make_rig(prefill=None, **settings, **FP8)
    results = [samples_of(r, r.submit(prompt_of(LENGTH), 20)) for r in (plain, split, unsplit)]
    assert results[0] != results[1] == results[2]
    assert split.d.status.prefilled_tokens == 1
    assert 2 * split.d.status.kv_bytes_received == plain.d.status.kv_bytes_received > 0
    assert 2 * split.p.status.kv_bytes_sent == plain.p.status.kv_bytes_sent > 0


def compare_restored_and_fetched_with_computed(make_rig, **settings):
    rig = make_rig(kv_cache_tokens=256, host_cache_gib=0.01, **settings, **FP8)
    prompts = [prompt_of(LENGTH, seed) for seed in range(6)]
    computed = [samples_of(rig, rig.submit_on(rig.d, prompt)) for prompt in prompts]
    assert samples_of(rig, rig.submit_on(rig.d, prompts[0])) == computed[0]
    assert samples_of(rig, rig.submit_on(rig.p, prompts[1], holder=rig.d)) == computed[1]
    assert (rig.d.status.prefilled_tokens, rig.p.status.prefilled_tokens) == (6 * LENGTH + 1, 1)
