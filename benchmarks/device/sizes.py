"""The models and loads of the benchmarks, at full size and tiny."""

from dataclasses import dataclass

from benchmarks.device.bench import Bench
from benchmarks.device.shapes import LLAMA_8B, QWEN3_30B_A3B, TINY_LLAMA, TINY_MIXTURE, Shape


@dataclass(frozen=True)
class Sizes:
    dense: Shape
    mixture: Shape
    draft_vocab_size: int
    kv_cache_tokens: int | None  # None is a server's default: all that the weights leave
    batch: int
    context_tokens: int  # of each sequence that decodes; at full load, its input and its output
    short_context_tokens: int
    prefill_tokens: int  # which are also the most in a step
    long_prefill_tokens: int
    timed_steps: int
    timed_full_load_steps: int
    traced_steps: int
    timed_prefills: int
    # Of the work that finds the device's limits.
    copy_bytes: int
    matrix_side: int


FULL = Sizes(
    dense=LLAMA_8B,
    mixture=QWEN3_30B_A3B,
    draft_vocab_size=32_000,
    kv_cache_tokens=None,
    batch=256,
    context_tokens=1000,
    short_context_tokens=250,
    prefill_tokens=4096,
    long_prefill_tokens=32_768,
    timed_steps=40,
    timed_full_load_steps=250,
    traced_steps=8,
    timed_prefills=3,
    copy_bytes=1 << 30,
    matrix_side=8192,
)
TINY = Sizes(
    dense=TINY_LLAMA,
    mixture=TINY_MIXTURE,
    draft_vocab_size=256,
    kv_cache_tokens=1024,
    batch=8,
    context_tokens=32,
    short_context_tokens=24,
    prefill_tokens=128,
    long_prefill_tokens=256,
    timed_steps=2,
    timed_full_load_steps=8,
    traced_steps=4,
    timed_prefills=1,
    copy_bytes=1 << 20,
    matrix_side=256,
)


def sizes_for(bench: Bench) -> Sizes:
    return TINY if bench.tiny else FULL
