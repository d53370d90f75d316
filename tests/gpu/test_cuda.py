"""The same comparisons as on CPU, with two engines on one card, real NIXL and no Ray."""

import pytest
import torch

from tests.support.comparisons import (
    compare,
    compare_drafts_beams_and_scores,
    compare_restored_and_fetched,
    mixed_traffic,
)
from tests.support.models import CONFIGS, prompt_of, save_model
from workers.assembly import assemble
from workers.config import Share, WorkerConfig
from workers.core import Host, WorkerCore
from workers.protocol import Generate
from workers.request import Request, SamplingParams

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.timeout(1800),  # the first run compiles FlashInfer's kernels
]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("model", ["neo-24", "llama3", "llama-odd-heads"])
def test_matches_transformers_across_the_split(make_rig, model, dtype):
    rig = make_rig(model, device="cuda", dtype=dtype)
    assert ("FlashInfer" in rig.d.info.kernels) == (dtype != "float32" and "odd" not in model)
    compare(rig)
    assert rig.d.status.kv_bytes_received > 0


@pytest.mark.parametrize("proposer", ["ngram", "model", "eagle3", "medusa"])
def test_drafts_beams_and_scores(make_rig, draft_of, proposer):
    rig = make_rig(device="cuda", dtype="bfloat16", draft_model=draft_of[proposer])
    compare_drafts_beams_and_scores(rig)


@pytest.mark.parametrize("draft", ["llama", "gemma2"])
def test_auto_is_the_stored_float16_unless_the_draft_overflows_it(tiny, tmp_path, draft):
    save_model(CONFIGS["llama"](), tmp_path, torch.float16)
    config = WorkerConfig(model=str(tmp_path), draft_model=tiny(draft), device="cuda")
    backend = assemble(config, Share(memory=0.3)).backend
    assert (backend.dtype == torch.float16) == (draft == "llama")


def test_restored_and_fetched_kv_matches_transformers(make_rig):
    compare_restored_and_fetched(make_rig(device="cuda", kv_cache_tokens=512, host_cache_gib=0.01))


def test_no_stream_has_to_wait_for_the_grammars_vocabulary(make_rig):
    assert "_vocabulary" in vars(make_rig(prefill=None, device="cuda").d._grammars)


def test_one_engine_under_preemption(make_rig):
    rig = make_rig(prefill=None, device="cuda", kv_cache_tokens=256)
    rig.assert_same(*mixed_traffic(rig))
    assert rig.d.status.preemptions > 0


def test_a_seed_gives_the_same_stream_as_on_cpu(make_rig):
    sampling = {"temperature": 1.0, "top_p": 0.9, "seed": 3, "repetition_penalty": 1.2}
    runs = [make_rig(device=d).same(prompt_of(40), 40, sampling=sampling) for d in ("cpu", "cuda")]
    assert runs[0].tokens() == runs[1].tokens()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("proposer", [None, "model", "eagle3", "medusa"])
def test_launching_a_step_never_waits_for_the_device(tiny, draft_of, proposer, dtype):
    models = {
        "model": tiny("neo-24" if proposer else "llama3"),
        "draft_model": draft_of.get(proposer),
    }
    config = WorkerConfig(**models, device="cuda", dtype=dtype, max_batch_tokens=32)
    assembly = assemble(config, Share(memory=0.3))
    core = WorkerCore("gpu", assembly.layout, assembly.capacity, Host(b"", None, None))
    sampling = SamplingParams(1.0, 50, 0.9, 0.01, 1.1, logit_bias={1: 1.0}, logprobs=2)
    for number, params in enumerate([sampling, SamplingParams()]):
        core.on_message(
            None,
            Generate(Request(str(number), prompt_of(50, number), 8, params, n=2), {0: [], 1: []}),
        )
    while step := core.scheduler.schedule():
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = assembly.runner.launch(step)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        core.scheduler.apply(result())
    assert core.status().generated_tokens == 32
