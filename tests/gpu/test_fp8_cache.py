"""The same comparisons of the FP8 cache as on the CPU, through whole engines."""

import pytest

from tests.support.comparisons import compare, compare_drafts_beams_and_scores
from tests.support.fp8_cache import (
    FP8,
    compare_restored_and_fetched_with_computed,
    compare_split_with_unsplit,
    round_the_reference,
)

ON_GPU = {"dtype": "bfloat16"}


@pytest.mark.parametrize("model", ["neo-24", "gemma2", "llama-odd-heads"])
def test_matches_transformers_across_the_split(make_rig, monkeypatch, model):
    round_the_reference(monkeypatch)
    rig = make_rig(model, **ON_GPU, **FP8)
    compare(rig)
    assert rig.d.status.kv_bytes_received > 0


@pytest.mark.parametrize("proposer", ["model", "eagle3"])
def test_drafts_beams_and_scores(make_rig, draft_of, monkeypatch, proposer):
    round_the_reference(monkeypatch)
    compare_drafts_beams_and_scores(make_rig(draft_model=draft_of[proposer], **ON_GPU, **FP8))


def test_a_split_moves_half_the_bytes_and_changes_no_bit(make_rig):
    compare_split_with_unsplit(make_rig, **ON_GPU)


def test_the_host_tier_and_peers_change_no_bit(make_rig):
    compare_restored_and_fetched_with_computed(make_rig, **ON_GPU)
