"""The arithmetic behind each share of a device's limit."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.device.engine import load_of
from benchmarks.device.roofline import Limits, Roofline, StepLoad
from benchmarks.device.shapes import LLAMA_8B, QWEN3_30B_A3B, TINY_LLAMA, TINY_MIXTURE
from workers.config.settings import WorkerConfig
from workers.core.arrays import ints
from workers.core.scheduler.batch import Batch
from workers.core.scheduler.step import Step
from workers.models.loading.sources import Sources

LIMITS = Limits(bytes_per_s=3e12, flops_per_s=700e12, fp8_flops_per_s=1400e12)
ONE_TOKEN = StepLoad(sequences=1, tokens=1, context_tokens=0, attention_pairs=0, sampled_rows=1)
PREFILL = StepLoad(1, 4096, 4096, attention_pairs=4096 * 4097 // 2, sampled_rows=1)


def all_weights(shape):
    layer = shape.shared_layer_weights + shape.experts * shape.mlp_weights
    return shape.layers * layer + 2 * shape.head_weights


@pytest.mark.parametrize(("shape", "published"), [(LLAMA_8B, 8.03e9), (QWEN3_30B_A3B, 30.5e9)])
def test_a_shape_has_its_models_published_count_of_parameters(shape, published):
    assert all_weights(shape) == pytest.approx(published, rel=0.002)


@pytest.mark.parametrize("shape", [TINY_LLAMA, TINY_MIXTURE], ids=lambda shape: shape.name)
def test_a_shape_counts_the_matrices_that_transformers_builds_from_its_config(shape, tmp_path):
    config = AutoConfig.from_pretrained(shape.save_configs(tmp_path)["model"])
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    assert all_weights(shape) == sum(p.numel() for p in model.parameters() if p.dim() > 1)


@pytest.mark.parametrize(
    "shape",
    [LLAMA_8B, LLAMA_8B.in_fp8(), LLAMA_8B.with_eagle3(32_000), QWEN3_30B_A3B],
    ids=lambda shape: shape.name,
)
def test_a_worker_accepts_each_full_shape_and_expects_the_bytes_that_are_counted(shape, tmp_path):
    sources = Sources(WorkerConfig(**shape.save_configs(tmp_path), random_weights=True))
    card = SimpleNamespace(
        dtype=torch.bfloat16, weight_size=lambda _: 2, has_fp8_linear=True, has_fp8_experts=True
    )
    every_expert = ONE_TOKEN._replace(tokens=10_000)
    counted = Roofline(shape, LIMITS).bytes_read(every_expert) + 2 * shape.head_weights
    assert sources.target.weight_bytes(card, 1) == pytest.approx(counted, rel=0.001)
    assert (sources.draft and sources.draft.kind) == ("eagle3" if shape.draft_vocab_size else None)
    assert not any(sources.target.shape.windows)


def test_one_token_reads_only_the_mixtures_published_active_parameters():
    read = Roofline(QWEN3_30B_A3B, LIMITS).bytes_read(ONE_TOKEN) / 2
    assert read + QWEN3_30B_A3B.head_weights == pytest.approx(3.3e9, rel=0.02)


def test_each_token_of_context_adds_its_kv():
    read = Roofline(LLAMA_8B, LIMITS).bytes_read
    assert read(ONE_TOKEN._replace(context_tokens=1000)) - read(ONE_TOKEN) == 1000 * 128 * 1024


def test_each_draft_in_a_chain_reads_the_head_again():
    read = Roofline(LLAMA_8B.with_eagle3(32_000), LIMITS).bytes_read
    qkv, out, mlp, head = 8192 * 6144, 4096 * 4096, 3 * 4096 * 14_336, 32_000 * 4096
    fusion = 3 * 4096 * 4096
    extra = read(ONE_TOKEN._replace(drafts=4, draft_depth=4)) - read(ONE_TOKEN)
    assert extra == 2 * (4 * (qkv + out + mlp + head) + fusion)


@pytest.mark.parametrize(
    ("shape", "steps", "least_s", "limit"),
    [
        (LLAMA_8B, [ONE_TOKEN], 15.01e9 / 3e12, "bandwidth"),
        (LLAMA_8B, [PREFILL], (57.17e12 + 4.4e12) / 700e12, "matrix rate"),
        (LLAMA_8B, [ONE_TOKEN, PREFILL], 15.01e9 / 3e12 + 61.57e12 / 700e12, "roofline"),
        (LLAMA_8B.in_fp8(), [ONE_TOKEN], 8.03e9 / 3e12, "bandwidth"),
        (LLAMA_8B.in_fp8(), [PREFILL], 57.17e12 / 1400e12 + 4.4e12 / 700e12, "FP8 matrix rate"),
    ],
)
def test_each_step_is_bound_by_its_slower_limit(shape, steps, least_s, limit):
    assert Roofline(shape, LIMITS).bound(steps) == (pytest.approx(least_s, rel=0.001), limit)


def test_a_steps_load_is_read_from_its_chunks():
    batch = Batch(16, ints(10, 20, 0), ints(11, 23, 4), {})
    samples, drafts = mock.Mock(__len__=lambda _: 4), mock.Mock(counts=ints(2))
    assert load_of(Step(batch, samples=samples, drafts=drafts)) == StepLoad(
        sequences=3,
        tokens=8,
        context_tokens=11 + 23 + 4,
        attention_pairs=11 + (21 + 22 + 23) + (1 + 2 + 3 + 4),
        sampled_rows=4,
        drafts=2,
        draft_depth=2,
    )
