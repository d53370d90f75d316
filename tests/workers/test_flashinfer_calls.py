import pytest
import torch

pytest.importorskip("flashinfer", reason="`make test` installs FlashInfer's Python")

from tests.support import flashinfer_dry_run
from tests.support.comparisons import compare, compare_drafts_beams_and_scores
from tests.support.flashinfer_dry_attention import CAUSAL, CUSTOM, MULTI_ITEM
from tests.support.fp8_cache import FP8, round_the_reference
from workers.backends.flashinfer_backend import FlashInferBackend

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs the real kernels")


@pytest.mark.parametrize(
    ("model", "dtype"),
    [("neo-24", "bfloat16"), ("neo-8", "float16"), ("llama3", "bfloat16"), ("llama", "float16")],
)
def test_our_calls_give_the_results_of_transformers(make_rig, monkeypatch, model, dtype):
    flashinfer_dry_run.install(monkeypatch)
    rig = make_rig(model, dtype=dtype)
    assert "FlashInfer" in rig.d.info.kernels
    warm_up_replays = flashinfer_dry_run.Recorder.replays
    compare(rig)
    assert flashinfer_dry_run.Recorder.replays > warm_up_replays


@pytest.mark.parametrize("proposer", ["model", "eagle3", "medusa"])
def test_so_do_drafts_beams_and_scores(make_rig, draft_of, monkeypatch, proposer):
    flashinfer_dry_run.install(monkeypatch)
    compare_drafts_beams_and_scores(make_rig(dtype="bfloat16", draft_model=draft_of[proposer]))


def test_and_so_they_do_with_an_fp8_cache(make_rig, draft_of, monkeypatch):
    flashinfer_dry_run.install(monkeypatch)
    round_the_reference(monkeypatch)
    rig = make_rig(dtype="bfloat16", draft_model=draft_of["eagle3"], **FP8)
    assert {pool.dtype for pool in rig.d._runner.pools.values()} == {torch.float8_e4m3fn}
    compare_drafts_beams_and_scores(rig)
    assert flashinfer_dry_run.mask_modes >= {CAUSAL, CUSTOM, MULTI_ITEM}


def test_and_so_they_do_on_two_ranks(make_rig, monkeypatch):
    flashinfer_dry_run.install(monkeypatch)
    rig = make_rig("llama3", dtype="bfloat16", decode={"width": 2})
    warm_up_replays = flashinfer_dry_run.Recorder.replays
    compare(rig)
    assert flashinfer_dry_run.Recorder.replays > warm_up_replays


def test_a_new_back_end_holds_no_memory_that_sizing_would_miss(monkeypatch):
    flashinfer_dry_run.install(monkeypatch)
    backend = FlashInferBackend(torch.device("cpu"), torch.bfloat16)
    assert not [name for name, value in vars(backend).items() if torch.is_tensor(value)]
