import pytest
import torch

pytest.importorskip("flashinfer", reason="`make test` installs FlashInfer's Python")

from tests.support import flashinfer_dry_run
from tests.support.comparisons import compare, compare_drafts_beams_and_scores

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
