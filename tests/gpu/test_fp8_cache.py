"""The same comparisons of the FP8 cache as on the CPU, in the kernels and in whole engines."""

import pytest

from tests.gpu.backends import cuda_backend
from tests.support.comparisons import compare, compare_drafts_beams_and_scores
from tests.support.exact_attention import (
    DECODES,
    MIXED,
    WINDOWS,
    compare_every_number_in_fp8,
    compare_with_exact,
)
from tests.support.fp8_cache import (
    FP8,
    compare_restored_and_fetched_with_computed,
    compare_split_with_unsplit,
    round_the_reference,
)
from workers.backends.attention import AttentionShape

ON_GPU = {"dtype": "bfloat16"}


# FlashInfer reads an FP8 head of 64 with code of its own, and widens larger ones beforehand.
@pytest.mark.parametrize(
    ("dtype", "head_dim", "soft_cap"),
    [
        ("float32", 64, 5.0),
        ("float16", 64, None),
        ("bfloat16", 64, None),
        ("bfloat16", 64, 5.0),
        ("bfloat16", 128, None),
        ("bfloat16", 256, 5.0),
    ],
)
def test_an_fp8_cache_loses_nothing_but_its_rounding(dtype, head_dim, soft_cap):
    shape = AttentionShape(6, 2, head_dim, head_dim**-0.5, WINDOWS, soft_cap)
    backend = cuda_backend(dtype, shape)
    for sequences in DECODES, MIXED:
        compare_with_exact(backend, shape, sequences, is_fp8=True)
    compare_every_number_in_fp8(backend, shape)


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
