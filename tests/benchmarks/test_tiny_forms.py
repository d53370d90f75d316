"""The benchmarks run, in small sizes. No figure of theirs is judged."""

import subprocess
import sys

import pytest

from benchmarks.host import Case, step_parts_s
from benchmarks.ingress import seconds_per_token
from benchmarks.lora import measure
from benchmarks.routing import index_bytes_per_block
from benchmarks.workloads import Workload


def table(*command):
    output = subprocess.check_output([sys.executable, "-m", *command], text=True)
    return [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("| ")]


def test_the_device_benchmark_prints_every_measure():
    rows = {row[0]: row[1:] for row in table("benchmarks.device", "--shape", "tiny")}
    for name in [
        "Tiny dense: decode, batch 8, context 32, temperature 1",
        "Tiny dense: decode, batch 8, context 32, top-p with a penalty",
        "Tiny dense: first token of 256",
        "Tiny dense: full load, 32 tokens in and out",
        "Tiny dense with EAGLE-3: decode, batch 1, context 32, greedy",
        "Tiny mixture: decode, batch 1, context 32, greedy",
        "Tiny dense: transfer of 128 tokens",
        "Tiny dense: first token of 32, split",
    ]:
        assert "% of the" in rows[name][1]
    assert any(name.startswith("Tiny dense in FP8") for name in rows)


def test_the_routing_benchmark_prints_every_cluster():
    rows = table("benchmarks.routing", "--workers", "8", "--tokens", "2048", "--decisions", "20")
    assert len(rows) == 4 and all(float(row[2]) > 0 for row in rows[1:])


def test_the_lora_benchmark_prints_a_ratio(tiny, capsys, monkeypatch):
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0})  # so PyTorch gains no threads
    measure(tiny("llama3"), Workload(4, 6, 0, own_tokens=8, output_tokens=3), 1, "float32")
    base, own, ratio, _ = map(float, capsys.readouterr().out.splitlines()[-1].split("|")[1:-1])
    assert ratio == pytest.approx(own / base, abs=1 / base + 0.01)


def test_the_index_does_not_grow_as_the_caches_turn_over():
    sizes = list(index_bytes_per_block(turnovers=12, blocks=300))
    assert max(sizes[6:]) <= 1.05 * max(sizes[:6])


def test_the_host_benchmark_times_every_part():
    cases = [Case(100), Case(100, has_penalties=True), Case(100, beam_width=4)]
    plain, penalised, beams = step_parts_s(cases, sequences=8, rounds=1).values()
    assert len(plain) == 4 and "The sampler's arithmetic" in penalised
    assert min(*plain.values(), *penalised.values(), *beams.values()) > 0


@pytest.mark.parametrize("is_bare", [False, True])
def test_the_ingress_benchmark_streams(tiny, is_bare):
    assert seconds_per_token(None if is_bare else tiny("llama"), streams=128, steps=30) > 0
