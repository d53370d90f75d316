"""The FlashInfer modules that these tests and the device benchmarks load, compiled all at once."""

import os
import shutil
from functools import cache

import psutil
import torch

from workers.backends.selection import prepare_flashinfer
from workers.memory import available_host_bytes

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
COMPILER_BYTES = 2 << 30  # allowed for each nvcc

# The dtypes of queries and of KV, the head size, and whether scores are capped.
FULL_ONLY = [(BF16, BF16, 128, False)]
FULL_AND_WINDOWED = [
    (BF16, BF16, 64, False),
    (FP16, FP16, 64, False),
    (BF16, BF16, 64, True),
    (BF16, FP8, 64, False),
    (BF16, FP8, 64, True),
    (FP16, FP8, 64, False),
    (BF16, FP8, 128, False),
    (BF16, FP8, 256, True),
]


@cache
def specs():
    prepare_flashinfer()
    from flashinfer.jit import gen_act_and_mul_module
    from flashinfer.jit.attention.modules import _gen_batch_prefill_primary_module
    from flashinfer.jit.norm import gen_norm_module
    from flashinfer.jit.rope import gen_rope_module

    attention = [
        _gen_batch_prefill_primary_module("fa2", q, kv, q, torch.int32, d, d, 0, window, cap, False)
        for window, kinds in [(False, FULL_ONLY + FULL_AND_WINDOWED), (True, FULL_AND_WINDOWED)]
        for q, kv, d, cap in kinds
    ]
    activations = map(gen_act_and_mul_module, ("silu", "gelu_tanh"))
    return [gen_norm_module(), gen_rope_module(), *activations, *attention]


def names():
    return {spec.name for spec in specs()}


def compiler_jobs():
    cores = len(psutil.Process().cpu_affinity())
    return max(1, min(cores, available_host_bytes() // COMPILER_BYTES))


def compile_at_once(wanted):
    """One ninja builds them all. It passes over what is built, so it can be stopped and resumed."""
    from flashinfer.jit import build_jit_specs, env

    os.environ.setdefault("MAX_JOBS", str(compiler_jobs()))
    build_jit_specs(wanted, verbose=True)
    # FlashInfer loads a module by running ninja in that module's folder. Without the records of
    # this build, it would compile the module again.
    for spec in [spec for spec in wanted if not spec.is_aot]:
        for record in ".ninja_log", ".ninja_deps":
            shutil.copy(env.FLASHINFER_JIT_DIR / record, spec.build_dir)
