"""The model and the GPUs that each large file of `configs/` is for."""

from pathlib import Path
from typing import NamedTuple

from cluster.config.settings import Config, parse_config, read_config_file
from workers.models.families.decoder_config import DecoderConfig
from workers.models.families.gemma import Gemma3TextConfig
from workers.models.families.llama import LlamaConfig
from workers.models.families.qwen import Qwen3MoeConfig

CONFIGS = Path(__file__).parents[2] / "configs"


class Card(NamedTuple):
    """Peak rates, as its maker gives them."""

    gib: float
    flops_per_s: float  # dense, in bfloat16
    memory_bytes_per_s: float
    nvlink_bytes_per_s: float  # each way


A100_40GB = Card(39.5, 312e12, 1555e9, 300e9)
H100_SXM = Card(79.2, 989e12, 3350e9, 450e9)


class Point(NamedTuple):
    file: str
    gpus: int
    card: Card
    model: DecoderConfig  # its shape is written out, since most of these models are gated

    def read_config(self) -> Config:
        return parse_config(read_config_file(CONFIGS / self.file))


def _sized(family: type[DecoderConfig], *sizes: int, **others: int) -> DecoderConfig:
    names = "num_hidden_layers", "hidden_size", "intermediate_size"
    heads = "num_attention_heads", "num_key_value_heads"
    return family.from_file(dict(zip(names + heads, sizes, strict=True)) | others)


_LLAMA_8B = _sized(LlamaConfig, 32, 4096, 14_336, 32, 8, vocab_size=128_256)
_LLAMA_70B = _sized(LlamaConfig, 80, 8192, 28_672, 64, 8, vocab_size=128_256)
_GEMMA_27B = _sized(Gemma3TextConfig, 62, 5376, 21_504, 32, 16, head_dim=128, sliding_window=1024)
_QWEN_30B = _sized(Qwen3MoeConfig, 48, 2048, 6144, 32, 4, head_dim=128)

POINTS = (
    Point("llama-3.1-8b.yaml", 4, A100_40GB, _LLAMA_8B),
    Point("llama-3.3-70b.yaml", 8, H100_SXM, _LLAMA_70B),
    Point("gemma-3-27b.yaml", 4, H100_SXM, _GEMMA_27B),
    Point("qwen3-30b-a3b.yaml", 4, H100_SXM, _QWEN_30B),
)
