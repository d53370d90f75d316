"""The files of `configs/` fit the GPUs that they name, as docs/sizing.md says."""

from pathlib import Path

import pytest
import torch

from cluster.cli import read_arguments
from kvtransfer.layout import Layout, PoolId
from tests.workers.test_model_configs import PUBLISHED, sized, source_of
from tests.workers.test_sizing import GIB, Room
from workers.backends.cpu import CpuBackend
from workers.backends.cuda import CudaBackend
from workers.memory import USABLE
from workers.ranks.collective import ALONE
from workers.sizing import Sizer

ROOT = Path(__file__).parents[2]
STEP_GIB = 4
LLAMA_70B = PUBLISHED["Llama 3.1"] | sized("llama", 8192, 28_672, 80, 64, 8, None, None)
# The model's shape, its published billions of parameters, and the GiB of a card.
STARTING_POINTS = {
    "llama-3.1-8b.yaml": (PUBLISHED["Llama 3.1"], 8.0, 39.5),
    "llama-3.3-70b.yaml": (LLAMA_70B, 70.6, 79.2),
    "gemma-3-27b.yaml": (PUBLISHED["Gemma 3 that can see"], 27.0, 79.2),
    "qwen3-30b-a3b.yaml": (PUBLISHED["Qwen3-MoE"], 30.5, 79.2),
}


@pytest.mark.parametrize("name", STARTING_POINTS)
def test_each_role_holds_a_whole_context(tmp_path, name):
    written, billions, card_gib = STARTING_POINTS[name]
    config = read_arguments(["serve", "--config", str(ROOT / "configs" / name)])
    source = source_of(tmp_path, written, max_model_len=config.max_model_len)
    backend = CpuBackend(torch.bfloat16, 1)
    assert source.weight_bytes(backend, 1) / 2e9 == pytest.approx(billions, abs=0.1)
    for role, settings in config.roles.items():
        source.check_width(settings.width)
        weights_gib = source.weight_bytes(backend, settings.width) / GIB
        layout = Layout("bfloat16", 16, source.shape.part(settings.width).pools("target"), {})
        batch_tokens = config.max_batch_tokens or CudaBackend.default_batch_tokens
        sizer = Sizer(config.worker, layout, config.max_model_len, batch_tokens)
        room = Room(card_gib * USABLE - weights_gib)
        tokens = (
            16 * sizer.count_blocks(room, ALONE, lambda: STEP_GIB * GIB)[PoolId("target", None)]
        )
        assert tokens >= config.max_model_len
        figures = (
            f"{settings.workers} of {settings.width} | {weights_gib:.1f} | {tokens // 1000:,},000"
        )
        assert f"| {role} | {figures} |" in (ROOT / "docs/sizing.md").read_text()
