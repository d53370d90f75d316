"""Memory sizing. These read the whole GPU's free memory, so nothing else may run on it."""

import pytest
import torch

from tests.gpu.device import IS_EMULATED
from tests.support.models import llama, save_model
from workers.engine.memory import GpuMemory
from workers.runner.warm_up import run_worst_step


def test_a_peak_is_seen_after_it_has_passed():
    memory = GpuMemory(torch.device("cuda", 0), 0.3)
    room, size = memory.room_bytes(), 256 << 20
    assert memory.peak_bytes(lambda: torch.ones(size // 4, device="cuda").sum().item()) >= size
    assert memory.room_bytes() == pytest.approx(room, abs=64 << 20)


def test_a_worker_fills_its_share_and_stays_within_it_on_its_worst_step(make_rig, tmp_path):
    # So much context that memory alone bounds the pools.
    context, batch_tokens = (32_768, 512) if IS_EMULATED else (131_072, 32_768)
    save_model(llama(max_position_embeddings=context, num_hidden_layers=8), tmp_path)
    torch.cuda.empty_cache()
    share, before = 0.3 * torch.cuda.mem_get_info()[1], torch.cuda.memory_reserved()
    settings = {"dtype": "bfloat16", "kv_cache_tokens": None, "max_batch_tokens": batch_tokens}
    settings["max_num_seqs"] = sequences = 256 if IS_EMULATED else 1024
    runner = make_rig(str(tmp_path), prefill=None, **settings).d._runner
    torch.cuda.reset_peak_memory_stats()
    run_worst_step(runner, batch_tokens, sequences, context)
    assert 0.8 * share <= torch.cuda.max_memory_reserved() - before <= share
