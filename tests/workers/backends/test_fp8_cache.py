"""Whole engines with an FP8 cache. `test_exact_attention.py` has the kernels alone."""

import torch

from tests.support.comparisons import compare_drafts_beams_and_scores
from tests.support.fp8_cache import (
    FP8,
    LENGTH,
    compare_restored_and_fetched_with_computed,
    compare_split_with_unsplit,
    round_the_reference,
    samples_of,
)
from tests.support.models import prompt_of
from tests.support.reference import reference_logprobs


def test_a_split_moves_half_the_bytes_and_changes_no_bit(make_rig):
    compare_split_with_unsplit(make_rig, dtype="bfloat16")


def test_the_host_tier_and_peers_change_no_bit(make_rig):
    compare_restored_and_fetched_with_computed(make_rig, dtype="bfloat16")


def test_the_error_is_that_of_transformers_with_its_kv_rounded(make_rig, monkeypatch):
    """Not to the usual tolerance, since a number close to a tie may round either way."""
    rig, prompt = make_rig("llama", decode={"tp_size": 2}, **FP8), prompt_of(LENGTH)
    samples = samples_of(rig, rig.submit(prompt, 30, sampling={"logprobs": 20}))
    tokens = [sample.token for sample in samples]
    ids, ours = torch.tensor([sample.alternatives for sample in samples]).unbind(-1)
    unrounded = reference_logprobs(rig.model, prompt, tokens).gather(1, ids.long())
    round_the_reference(monkeypatch)
    rounded = reference_logprobs(rig.model, prompt, tokens).gather(1, ids.long())
    assert (ours - rounded).abs().mean() < 0.2 * (unrounded - rounded).abs().mean()
    assert rig.d.status.prefilled_tokens == 1


def test_drafts_beams_and_scores(make_rig, draft_of, monkeypatch):
    round_the_reference(monkeypatch)
    rig = make_rig(dtype="bfloat16", draft_model=draft_of["eagle3"], **FP8)
    compare_drafts_beams_and_scores(rig)
