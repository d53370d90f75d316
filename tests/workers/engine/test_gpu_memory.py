"""A GPU worker's wait for memory that a dead worker's pools still take, on a made-up clock."""

from math import inf
from unittest import mock

import pytest
import torch

from kvtransfer.layout import Layout
from workers.backends.attention import AttentionShape
from workers.backends.collective import SINGLE_RANK_GROUP
from workers.config.errors import StartupError
from workers.config.settings import WorkerConfig
from workers.engine import memory
from workers.engine.memory import MAX_WAIT_FOR_SHARE_S, GpuMemory
from workers.engine.sizing import Sizer, require_room_for_weights

GIB = 1 << 30
LLAMA_8B = Layout("bfloat16", 16, AttentionShape(32, 8, 128, 1, (None,) * 32).pools("target"), {})


class Card:
    """It has 80 GiB. `held` gives the GiB of each foreign allocation, and when it is freed."""

    def __init__(self, held):
        self._held = held
        self.own_bytes = 0
        self.now_s = 0.0

    def mem_get_info(self, _):
        context_bytes = GIB // 2
        foreign_bytes = GIB * sum(gib for gib, freed_s in self._held if self.now_s < freed_s)
        return 80 * GIB - context_bytes - self.own_bytes - foreign_bytes, 80 * GIB

    def monotonic(self):
        return self.now_s

    def sleep(self, seconds):
        self.now_s += seconds


@pytest.fixture
def start_worker(monkeypatch):
    def start(held=(), weights_gib=15, share=1.0, **settings):
        """Return the worker's blocks of KV, and how long it waited."""
        card = Card(held)
        monkeypatch.setattr(memory, "time", card)
        monkeypatch.setattr(torch.cuda, "mem_get_info", card.mem_get_info)
        monkeypatch.setattr(GpuMemory, "_held_bytes", lambda _: card.own_bytes)
        config = WorkerConfig(model="m", **settings)
        gpu = memory.memory_of(config, torch.device("cuda"), share, 1)
        require_room_for_weights(config, lambda _: weights_gib * GIB, [1], gpu)
        card.own_bytes = weights_gib * GIB
        sizer = Sizer(config, LLAMA_8B, 8192, 4096)
        (blocks,) = sizer.count_blocks(gpu, SINGLE_RANK_GROUP, lambda: 4 * GIB).values()
        return blocks, card.now_s

    return start


@pytest.mark.parametrize(
    ("held", "weights_gib", "share"),
    [
        pytest.param([(53, 5)], 15, 1.0, id="the weights fit meanwhile"),
        pytest.param([(38, 5), (30, 5)], 15, 1.0, id="the weights must wait too"),
        pytest.param([(66, 5), (1, 5.2)], 1, 1.0, id="a small pool is freed last"),
        pytest.param([(37, inf), (17, 5)], 15, 0.5, id="on half of a card"),
    ],
)
def test_a_replacement_waits_for_its_predecessors_capacity(
    start_worker, caplog, held, weights_gib, share
):
    neighbours = [(gib, freed_s) for gib, freed_s in held if freed_s == inf]
    first_blocks, waited_s = start_worker(neighbours, weights_gib, share)
    assert (waited_s, caplog.text) == (0, "")
    blocks, waited_s = start_worker(held, weights_gib, share)
    assert blocks == first_blocks
    assert 5 <= waited_s <= 6
    assert "Waiting up to 60 s" in caplog.text
    assert "Going on without" not in caplog.text


def test_memory_that_never_comes_free_is_given_up_with_a_warning(start_worker, caplog):
    blocks, waited_s = start_worker([(53, inf)])
    assert waited_s == MAX_WAIT_FOR_SHARE_S
    assert 0 < blocks < start_worker()[0] / 5
    assert "Going on without 46.7 GiB" in caplog.text


def test_weights_that_never_fit_are_refused_after_the_wait(start_worker, caplog):
    with pytest.raises(StartupError, match="the weights need"):
        start_worker([(70, inf)])
    assert "Going on without" in caplog.text


def test_a_worker_waits_out_the_bound_only_once(start_worker):
    _, waited_s = start_worker([(30, inf), (40, MAX_WAIT_FOR_SHARE_S)])
    assert waited_s == MAX_WAIT_FOR_SHARE_S


def test_a_worker_whose_pools_fit_anyway_does_not_wait(start_worker):
    assert start_worker([(53, inf)], kv_cache_tokens=4096) == (256, 0)


@pytest.mark.parametrize("utilization", [0.5, 0.9, 0.97])
def test_weights_step_and_cache_fill_the_given_part_of_the_gpu(start_worker, utilization):
    blocks, waited_s = start_worker(gpu_memory_utilization=utilization)
    cache_gib = blocks * 16 * sum(LLAMA_8B.token_bytes().values()) / GIB
    assert 15 + 4 + cache_gib == pytest.approx(80 * utilization, abs=0.1) and not waited_s


def test_a_utilization_that_is_too_low_is_named_as_the_remedy(start_worker):
    with pytest.raises(StartupError, match="a higher --gpu-memory-utilization"):
        start_worker(gpu_memory_utilization=0.1)


def test_beside_a_cache_size_the_utilization_gets_a_notice_and_refuses_nothing(start_worker):
    settings = {"gpu_memory_utilization": 0.1, "kv_cache_tokens": 160_000}
    assert start_worker(**settings) == (10_000, 0)
    (notice,) = WorkerConfig(model="m", **settings).notices("cuda")
    assert "kv_cache_tokens" in notice
    assert WorkerConfig(model="m", gpu_memory_utilization=0.5).notices("cuda") == []
    assert WorkerConfig(model="m").notices("cpu") == []


def test_a_low_limit_of_sequences_leaves_the_prefix_cache_its_size():
    gpu = mock.Mock(default_kv_bytes=float("inf"), wait_for_room=lambda _: 50 * GIB)
    sizers = (Sizer(WorkerConfig(model="m"), LLAMA_8B, 4096, 4096, 1, n) for n in (1, 256))
    few, usual = (sizer.count_blocks(gpu, SINGLE_RANK_GROUP, lambda: GIB) for sizer in sizers)
    assert few == usual
