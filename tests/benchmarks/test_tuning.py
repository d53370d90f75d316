"""The search for the large files of `configs/`, and that those are what docs/sizing.md says."""

import json
import subprocess
import sys
from collections import defaultdict

import pytest
import torch

from benchmarks.tuning.__main__ import describe
from benchmarks.tuning.estimates import Efficiency, Estimate
from benchmarks.tuning.goodput import RATES, Goodput, Traffic, goodput
from benchmarks.tuning.points import CONFIGS, POINTS
from benchmarks.tuning.search import Result, fits, layouts, tune
from cluster.cli.common.trace import Row
from kvtransfer.layout import PoolId
from tests.workers.models.test_model_configs import PUBLISHED, sized, source_of
from workers.backends.cpu.backend import CpuBackend

LLAMA_8B, LLAMA_70B, GEMMA, QWEN = POINTS
# Each as it is published, and its billions of parameters.
MODELS = {
    LLAMA_8B.file: (PUBLISHED["Llama 3.1"], 8.0),
    LLAMA_70B.file: (
        PUBLISHED["Llama 3.1"] | sized("llama", 8192, 28_672, 80, 64, 8, None, None),
        70.6,
    ),
    GEMMA.file: (PUBLISHED["Gemma 3 that can see"], 27.0),
    QWEN.file: (PUBLISHED["Qwen3-MoE"], 30.5),
}
MANUAL = (CONFIGS.parent / "docs/sizing.md").read_text()
PEAK = Efficiency(1, 1)
each_point = pytest.mark.parametrize("point", POINTS, ids=lambda point: point.file)


def shape_of(config):
    return tuple((role.workers, role.tp_size) for role in config.roles.values())


def timing(point, width, tokens=1000):
    return Estimate(point, point.read_config(), width).timing([Row(1, 0, tokens, 0)], PEAK)


@each_point
def test_each_role_holds_a_whole_context(tmp_path, point):
    config, (written, billions) = point.read_config(), MODELS[point.file]
    source = source_of(tmp_path, written, max_model_len=config.max_model_len)
    backend = CpuBackend(torch.bfloat16, 1)
    assert source.weight_bytes(backend, 1) / 2e9 == pytest.approx(billions, abs=0.1)
    assert source.shape.pools("target") == point.model.shape.pools("target")
    assert sum(workers * width for workers, width in shape_of(config)) == point.gpus
    for role, settings in config.roles.items():
        source.check_tp_size(settings.tp_size)
        estimate = Estimate(point, config, settings.tp_size)
        assert estimate.weight_bytes == source.weight_bytes(backend, settings.tp_size)
        tokens = estimate.pool_tokens()[PoolId("target", None)]
        assert tokens >= config.max_model_len
        sizes = f"{estimate.weight_bytes / 2**30:.1f} | {tokens // 1000:,},000"
        assert f"| {role} | {settings.workers} of {settings.tp_size} | {sizes} |" in MANUAL


@each_point
def test_each_file_has_the_settings_that_the_search_put_first(point):
    row = describe(point, Result(point.read_config(), []))
    found, _ = (line for line in MANUAL.splitlines() if is_result(line, point))
    assert found.startswith(row)


def is_result(line, point):
    return line.startswith(f"| `{point.file}`") and "/s" in line


def test_a_timing_is_the_work_of_the_model_over_the_rates_of_its_card():
    found = timing(LLAMA_8B, 1)
    assert found.step_ms == pytest.approx(15.01e9 / 1555e9 * 1e3 + 32 * 0.04, rel=0.001)
    assert found.token_us == pytest.approx(2 * 6.979e9 / 312e12 * 1e6, rel=0.001)
    assert found.pair_ns == pytest.approx(4 * 4096 * 32 / 312e12 * 1e9)
    assert (found.kv_kib, found.context_ns) == (128, pytest.approx(131_072 / 1555))


def test_ranks_divide_the_work_and_pay_for_their_collectives():
    one, four = timing(LLAMA_8B, 1), timing(LLAMA_8B, 4)
    assert four.step_ms == pytest.approx((one.step_ms - 1.28) / 4 + 1.28 + 64 * 0.015)
    assert four.token_us == pytest.approx(one.token_us / 4 + 64 * 1.5 * 8192 / 300e3)
    assert (four.context_ns, four.kv_kib) == (pytest.approx(one.context_ns / 4), 128)


def test_a_token_computes_only_its_own_experts():
    assert timing(QWEN, 1).token_us == pytest.approx(2 * 2.718e9 / 989e12 * 1e6, rel=0.001)


def test_a_layer_with_a_window_costs_only_what_it_sees():
    within, past = timing(GEMMA, 1, tokens=1024), timing(GEMMA, 1, tokens=4096)
    assert (within.kv_kib, past.kv_kib) == (62 * 8, (10 + 52 / 4) * 8)
    assert past.pair_ns / within.pair_ns == pytest.approx((10 + 52 * 7 / 16) / 62)


def test_every_layout_that_fits_is_tried():
    assert len({shape_of(config) for config in layouts(LLAMA_8B)}) == 8
    fitting = {shape_of(config) for config in layouts(LLAMA_70B) if fits(LLAMA_70B, config)}
    assert fitting == {((1, 4), (1, 4)), ((2, 4),)}


def test_the_search_balances_the_traffics_and_leaves_a_default_for_a_clear_gain_only():
    rates = defaultdict(lambda: (30, 0.1), {((2, 1), (1, 2)): (10, 1), ((2, 2),): (4, 4)})

    def measure(configs):
        def gain(config):
            return (1.2 if config.prefill else 1.04) if config.max_batch_tokens == 2048 else 1

        return [Result(c, [Goodput(gain(c) * r, 0) for r in rates[shape_of(c)]]) for c in configs]

    found = [(shape_of(r.config), r.config.max_batch_tokens) for r in tune(LLAMA_8B, measure)]
    assert found == [(((2, 2),), None), (((2, 1), (1, 2)), 2048)]


def test_goodput_lies_under_what_the_arithmetic_allows_and_is_zero_if_no_rate_would_do():
    config = next(c for c in layouts(LLAMA_8B) if shape_of(c) == ((2, 2),))
    rows = [Row(line, 0, 4000, 1) for line in range(300)] + [Row(300, 0, 40_000, 1)]
    traffic = Traffic(rows, 0.5, 1).within(config.max_model_len)
    assert len(traffic.rows) == 300
    most = 2 / timing(LLAMA_8B, 2).step_s([(0, 4000)])
    assert 0.6 * most < goodput(LLAMA_8B, config, traffic, PEAK).requests_per_s < 1.1 * most
    assert most < RATES[-1]
    assert goodput(LLAMA_8B, config, traffic._replace(ttft_target_s=0.01), PEAK) == (0, 0)


def test_a_long_request_among_short_ones_fits_as_it_would_a_real_worker():
    config = next(c for c in layouts(GEMMA) if shape_of(c) == ((3, 1), (1, 1)))
    rows = [Row(line, 0, 500, 2) for line in range(300)] + [Row(300, 0, 50_000, 2)]
    assert Estimate(GEMMA, config, 1).kv_cache_tokens(rows) < 50_000
    traffic = Traffic(rows, 2, 1).within(config.max_model_len)
    assert goodput(GEMMA, config, traffic, PEAK).requests_per_s > 1


def test_the_command_prints_the_best_split_and_the_best_colocated_config(tmp_path):
    row = {"timestamp": 0, "input_length": 500, "output_length": 5, "hash_ids": []}
    (trace := tmp_path / "trace.jsonl").write_text(f"{json.dumps(row)}\n" * 5)
    command = [sys.executable, "-m", "benchmarks.tuning", trace, trace, "--only", LLAMA_70B.file]
    rows = subprocess.check_output(command, text=True).splitlines()[2:]
    assert sorted(row.split(" | ")[1] for row in rows) == ["1 of 4", "none"]
