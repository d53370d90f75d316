"""NCCL wants a GPU for each rank, so one card can try only the parts of tensor parallelism."""

import pytest
import torch

from benchmarks.server import serving
from tests.support.api import Api
from tests.support.comparisons import compare
from tests.support.models import prompt_of
from tests.support.reference import reference_logprobs
from workers.backends.graphs import GraphRecorder
from workers.config import Seat
from workers.memory import GpuMemory
from workers.ranks import collective

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.timeout(1800),  # the first run compiles FlashInfer's kernels
]


@pytest.mark.parametrize(("prefill", "decode"), [(2, 2), (1, 2), (2, 1)])
def test_heads_move_between_ranks_on_one_card(make_rig, monkeypatch, prefill, decode):
    monkeypatch.setattr(collective, "nccl_group", collective.gloo_group)
    compare(make_rig(device="cuda", prefill={"width": prefill}, decode={"width": decode}))


def test_a_graph_captures_nccls_sum(tmp_path):
    ranks = collective.Ranks(0, 2, collective.nccl_group(Seat(0, 1, tmp_path)))
    x = torch.ones(4, device="cuda")
    replay = GraphRecorder().capture(lambda: ranks.sum(2 * x))
    x.fill_(3)
    assert replay().tolist() == [6] * 4


@pytest.mark.parametrize(("prefill", "decode"), [(0, 2), (1, 2), (2, 1), (2, 2)])
@pytest.mark.parametrize("model", ["llama3", "mixtral"])
def test_nccl_and_graphs_match_transformers(tiny, model, prefill, decode):
    if torch.cuda.device_count() < prefill + decode:
        pytest.skip(f"needs {prefill + decode} GPUs")
    flags = [f"--prefill={min(prefill, 1)}", "--disaggregate=always", "--dtype=bfloat16"]
    flags += [f"--tensor-parallel={prefill or 1}", f"--decode-tensor-parallel={decode}"]
    with serving(tiny(model), *flags) as server:
        (choice,) = Api(server.port, tiny(model)).complete(prompt_of(100), max_tokens=60)["choices"]
    tokens, ours = choice["token_ids"], torch.tensor(choice["logprobs"]["token_logprobs"])
    exact, theirs = (
        reference_logprobs(tiny(model), prompt_of(100), tokens, dtype)[range(60), tokens]
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert (ours - exact).abs().mean() <= 2 * (theirs - exact).abs().mean()


def test_a_peak_is_seen_after_it_has_passed():
    memory = GpuMemory(torch.device("cuda", 0), 0.3)
    room = memory.room_bytes()
    assert memory.peak_bytes(lambda: torch.ones(1 << 28, device="cuda").sum()) >= 1 << 30
    assert memory.room_bytes() == pytest.approx(room, abs=64 << 20)


def test_a_worker_stays_within_its_share_on_its_worst_step(make_rig, tiny):
    share = 0.3 * torch.cuda.mem_get_info()[1]
    before = torch.cuda.memory_reserved()
    settings = {
        "device": "cuda",
        "dtype": "bfloat16",
        "kv_cache_tokens": None,
        "max_batch_tokens": 32_768,
    }
    rig = make_rig("neo-long", prefill=None, **settings)
    rig.d._runner.run_worst_step(32_768, 256, 4096)
    assert torch.cuda.max_memory_reserved() - before <= share
