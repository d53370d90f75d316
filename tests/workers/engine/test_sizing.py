"""What fits, and how memory is divided between windows."""

import re

import pytest
import torch

from kvtransfer.layout import Layout
from tests.support.models import llama, prompt_of
from tests.support.ranks import on_ranks
from workers.backends.attention import AttentionShape
from workers.backends.collective import SINGLE_RANK_GROUP
from workers.config.errors import StartupError
from workers.config.settings import RankResources, WorkerConfig
from workers.engine.memory import CpuMemory, Memory
from workers.engine.sizing import Sizer, require_room_for_weights
from workers.engine.startup import load_rank

GIB = 1 << 30
GEMMA3_27B = AttentionShape(32, 16, 128, 1, tuple(1024 if (i + 1) % 6 else None for i in range(62)))


class Room(Memory):
    """A GPU's, as numbers."""

    def __init__(self, gib):
        self._gib = gib

    def room_bytes(self):
        return int(self._gib * GIB)

    def peak_bytes(self, work):
        raise NotImplementedError


def gemma_pools(room_gib, ranks=SINGLE_RANK_GROUP, step_gib=2, shape=GEMMA3_27B, **settings):
    """Their tokens, and the GiB that they take."""
    config = WorkerConfig(model="m", **settings)
    layout = Layout("bfloat16", 16, shape.pools("target"), {}, is_fp8="kv_cache_dtype" in settings)
    sizer = Sizer(config, layout, config.max_model_len or 131_072, 4096)
    blocks = sizer.count_blocks(Room(room_gib), ranks, lambda: step_gib * GIB)
    size = sum(16 * blocks[pool] * each for pool, each in layout.token_bytes().items())
    return {pool.spec.window: 16 * count for pool, count in blocks.items()}, size / GIB


def test_the_pools_take_what_a_step_leaves_and_a_window_only_what_it_needs():
    tokens, gib = gemma_pools(42)
    assert 39.5 < gib <= 40
    assert tokens[None] > 200_000  # equal pools would hold 84,562
    assert 1024 <= (tokens[1024] - 5136) / (tokens[None] / 4096) < 1100
    assert gemma_pools(42, kv_cache_dtype="fp8")[0][None] > 2 * tokens[None]


def test_requests_within_the_window_need_equal_pools():
    assert gemma_pools(42, typical_context_tokens=1000)[0] == {None: 84_560, 1024: 84_560}


def test_a_stated_capacity_is_that_of_every_pool_unless_a_length_is_stated_too():
    assert gemma_pools(42, kv_cache_tokens=65_536)[0] == {None: 65_536, 1024: 65_536}
    tokens, _ = gemma_pools(42, kv_cache_tokens=65_536, typical_context_tokens=32_768)
    assert tokens == {None: 65_536, 1024: 2 * 1056 + 5136}


def test_ranks_agree_on_what_the_tightest_can_hold():
    sizes = on_ranks(2, lambda ranks: gemma_pools([42, 30][ranks.rank], ranks))
    assert sizes == [gemma_pools(30)] * 2


def test_only_the_tightest_rank_explains_a_context_that_does_not_fit(caplog):
    on_ranks(2, lambda ranks: gemma_pools([12, 42][ranks.rank], ranks))
    assert re.findall(r"the weights leave (\S+)", caplog.text) == ["12.00"]


def test_a_context_that_does_not_fit_is_refused_with_one_that_does(caplog):
    numbers = (
        "131072 tokens needs 25.44 GiB of KV, and the weights leave 12.00 GiB, of which a step"
    )
    with pytest.raises(StartupError, match=numbers) as refusal:
        gemma_pools(12, max_model_len=131_072)
    for flag in "--kv-cache-dtype fp8", "--tensor-parallel", "--typical-context-tokens":
        assert flag in str(refusal.value)
    assert gemma_pools(15, max_model_len=131_072, typical_context_tokens=131_072)[0][None] > 131_072
    (shorter,) = map(int, re.findall(r"--max-model-len (\d+)", str(refusal.value)))
    assert gemma_pools(12, max_model_len=shorter)[0][None] >= shorter
    assert not caplog.text
    assert gemma_pools(12)[0][None] == shorter
    assert f"Requests past {shorter} tokens will be refused" in caplog.text


@pytest.mark.parametrize("room_gib", [4, 5, 6, 7])
def test_the_advised_context_fits_though_it_moves_memory_to_the_windows(room_gib):
    with pytest.raises(StartupError) as refusal:
        gemma_pools(room_gib, max_model_len=131_072)
    (shorter,) = map(int, re.findall(r"--max-model-len (\d+)", str(refusal.value)))
    assert gemma_pools(room_gib, max_model_len=shorter)[0][None] >= shorter


def test_a_model_of_windows_alone_needs_no_room_for_its_whole_context(caplog):
    mistral = {"shape": AttentionShape(32, 8, 128, 1, (4096,) * 32), "max_model_len": 32_768}
    assert gemma_pools(3.5, **mistral)[0] == {4096: 12_288}
    assert not caplog.text
    with pytest.raises(StartupError, match=r"32768 tokens needs 1\.00 GiB of KV"):
        gemma_pools(2.75, **mistral)


def test_a_step_that_leaves_no_room_is_refused():
    with pytest.raises(StartupError, match=r"a step takes 13\.00 GiB; try .*--max-batch-tokens"):
        gemma_pools(12, step_gib=13)


def test_so_is_a_step_that_runs_out_of_memory_as_it_is_measured():
    def step_bytes():
        raise torch.OutOfMemoryError("CUDA out of memory")

    layout = Layout("bfloat16", 16, GEMMA3_27B.pools("target"), {})
    sizer = Sizer(WorkerConfig(model="m"), layout, 131_072, 65_536)
    with pytest.raises(StartupError, match=r"leave 3\.00 GiB, .* 65536 tokens .*--max-batch-t"):
        sizer.count_blocks(Room(3), SINGLE_RANK_GROUP, step_bytes)


def test_weights_that_do_not_fit_are_refused_with_the_tp_size_that_would():
    config, need = WorkerConfig(model="m"), r"65\.50 GiB on each of 2 ranks, .* room for 21\.00 GiB"
    with pytest.raises(StartupError, match=need + "; try --tensor-parallel 8$"):
        require_room_for_weights(config, lambda n: 131 * GIB // n, [2, 4, 8, 16], Room(21))


def test_a_huge_model_is_refused_before_any_weight_is_made(tmp_path):
    config = llama(hidden_size=6 << 20, vocab_size=1 << 20)
    config.save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=r"the weights need \d+\.\d\d GiB, and the device"):
        load_rank(
            WorkerConfig(model=str(tmp_path), device="cpu", random_weights=True), RankResources()
        )


@pytest.mark.parametrize("tp_size", [1, 2])
def test_a_worker_that_is_short_of_memory_measures_a_step_and_serves(
    make_rig, monkeypatch, draft_of, tp_size
):
    peaks, peak_bytes = [], CpuMemory.peak_bytes

    def measure(*arguments):
        peaks.append(peak_bytes(*arguments))
        return 240 << 20  # the real one counts whatever else this process does meanwhile

    monkeypatch.setattr(CpuMemory, "room_bytes", lambda _: 256 << 20)
    monkeypatch.setattr(CpuMemory, "peak_bytes", measure)
    settings = {"kv_cache_tokens": None, "typical_context_tokens": 256, "tp_size": tp_size}
    rig = make_rig(prefill=None, draft_model=draft_of["eagle3"], **settings)
    assert len(peaks) == tp_size
    assert 15 << 20 < sum(pool.nbytes for pool in rig.d._runner.pools.values()) < 17 << 20
    full, window = (pool.blocks for pool in rig.d.status.pools if pool.model == "target")
    assert window < full / 2
    rig.assert_same(*(rig.submit(prompt_of(length), 20) for length in (10, 100, 490)))
