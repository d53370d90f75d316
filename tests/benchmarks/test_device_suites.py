"""The device's suites on the CPU, where they must not report more than they measured."""

import contextlib
import gc
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from multiprocessing.connection import Connection

import pytest

from benchmarks.device import loading, sizes
from benchmarks.device.bench import Bench
from benchmarks.device.child import child
from benchmarks.device.suites import SUITES
from benchmarks.device.trace import Trace
from workers.runner.model_runner import ModelRunner


@pytest.fixture
def untimed(monkeypatch):
    """A bench whose tracer counts one operation for each step, and gives times to be ignored."""
    launch, launched = ModelRunner.launch, []

    def counted_launch(runner, step):
        launched.append(step)
        return launch(runner, step)

    @contextlib.contextmanager
    def tracer():
        trace, before = Trace(kernel_s={"step": 1}, busy_share=1), len(launched)
        yield trace
        trace.operations = len(launched) - before
        trace.kernels = Counter(step=trace.operations)

    monkeypatch.setattr(ModelRunner, "launch", counted_launch)
    monkeypatch.setattr(loading, "_measure_limits", pytest.fail)
    return Bench(tiny=True, timed=False, tracer=tracer)


def test_an_untimed_suite_gives_counts_for_each_step_and_no_times(untimed):
    results = list(SUITES["dense"].run(untimed))
    assert len({result.name for result in results}) == len(results) > 0
    for result in results:
        assert result.figures.keys() <= {"sequences"}
        assert (result.share, result.busy_share, result.not_run) == (None, None, None)
        assert (result.operations_per_step, result.top_kernels[0].time_share) == (1, None)


def test_a_random_head_drafts_in_full_to_the_last_step(monkeypatch, untimed):
    monkeypatch.setattr(sizes, "TINY", replace(sizes.TINY, traced_steps=12))
    figures = [result.figures for result in SUITES["drafts"].run(untimed)]
    assert figures == [{"drafts_per_sequence": 4}] * 2


def test_a_full_load_computes_as_many_prompt_tokens_as_it_generates(monkeypatch):
    def plan(measures, _):
        yield measures.full_load()

    monkeypatch.setattr(sizes, "TINY", replace(sizes.TINY, timed_full_load_steps=64))
    _, result = loading.measure_model(Bench(tiny=True), sizes.TINY.dense, plan)
    rates = result.figures
    assert rates["prompt_tokens_per_s"] / rates["output_tokens_per_s"] == pytest.approx(1, abs=0.05)
    assert rates["output_tokens_per_s"] * rates["step_ms"] / 1e3 == pytest.approx(8, abs=0.3)


def test_a_model_too_large_for_the_device_is_not_run(monkeypatch):
    monkeypatch.setattr("workers.engine.memory.available_host_bytes", lambda: 24 << 30)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    (result,) = SUITES["experts"].run(Bench())
    assert result.name == "Qwen3-30B-A3B"
    assert result.not_run.startswith("the weights need")


def test_a_load_too_large_for_the_pool_is_not_run(monkeypatch, untimed):
    monkeypatch.setattr(sizes, "TINY", replace(sizes.TINY, kv_cache_tokens=256))
    *small, large = SUITES["experts"].run(untimed)
    assert [result.not_run for result in small] == [None] * 3
    assert large.not_run.endswith("tokens of KV, and the pool has 256")


def test_a_suite_that_has_ended_leaves_the_device_to_the_next(untimed):
    def runners():
        gc.collect()
        return {id(thing) for thing in gc.get_objects() if type(thing) is ModelRunner}

    before = runners()
    list(SUITES["drafts"].run(untimed))
    assert runners() <= before


def test_a_child_calls_its_first_function_before_its_main(tmp_path):
    mark = tmp_path / "first"
    with child(Connection.send, "main", first=mark.touch) as connection:
        assert connection.recv() == "main"
        assert mark.exists()


def test_the_suites_are_listed_without_pytorch_and_run_without_ray_or_http():
    script = (
        "import sys, benchmarks.device.suites, benchmarks.device.table;"
        "assert 'torch' not in sys.modules;"
        "import benchmarks.device.plans;"
        "print(sorted({'ray', 'starlette', 'aiohttp', 'cluster', 'tests'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
