"""From the profiler's events to a trace, a measurement, its JSON and its row."""

import json
from collections import Counter
from dataclasses import asdict
from unittest import mock

import pytest
import torch

from benchmarks.device.measurement import Kernel, Measurement
from benchmarks.device.profiler import Event, profiled, read_events
from benchmarks.device.table import markdown_table
from benchmarks.device.trace import Trace

ATTENTION = "void flashinfer::(anonymous namespace)::BatchPrefill<128>(Params)"
TRACE = Trace(6, 2, Counter({"norm": 8, ATTENTION: 4}), {"norm": 0.25, ATTENTION: 0.75}, 0.9)


def trace_of(calls, runs=()):
    """A call's correlation id is its place in the list. The events come in no order."""
    events = [Event(name, False, id, id, id + 0.5) for id, name in enumerate(calls)]
    events += [Event(name, True, id, start, end) for name, id, start, end in runs]
    trace = Trace()
    read_events(reversed(events), trace)
    return trace


def test_a_graph_is_one_operation_and_each_of_its_kernels_is_counted():
    calls = ["cudaMemcpyAsync", "cudaGraphLaunch", "cuLaunchKernelEx", "cudaEventRecord"]
    runs = [("copy", 0, 10, 20), ("gemm", 1, 20, 50), ("gemm", 1, 60, 90), ("argmax", 2, 80, 110)]
    trace = trace_of(calls, runs)
    assert (trace.operations, trace.syncs) == (3, 0)
    assert trace.kernels == {"copy": 1, "gemm": 2, "argmax": 1}
    assert trace.kernel_s == pytest.approx({"copy": 10e-6, "gemm": 60e-6, "argmax": 30e-6})
    assert trace.busy_share == pytest.approx(0.9)


def test_a_copy_whose_call_the_profiler_left_out_is_still_an_operation():
    assert trace_of(["cudaLaunchKernelExC"], [("Memcpy DtoD", 99, 1, 2)]).operations == 2


@pytest.mark.parametrize(
    ("calls", "syncs"),
    [
        ("cudaLaunchKernel", 0),
        ("cudaLaunchKernel cudaEventQuery cudaStreamWaitEvent", 0),
        ("cudaMemcpyAsync cudaStreamSynchronize", 1),
        ("cudaGraphLaunch cudaEventSynchronize cudaEventRecord cudaEventSynchronize", 1),
        ("cudaEventSynchronize cudaMemsetAsync cuStreamSynchronize", 2),
        ("cudaMemcpy cudaMemcpy", 2),
        ("cudaLaunchKernel cudaDeviceSynchronize cudaLaunchKernel", 1),
    ],
)
def test_syncs_are_the_hosts_stalls_without_the_profilers_own(calls, syncs):
    assert trace_of([*calls.split(), "cudaDeviceSynchronize"]).syncs == syncs


def test_the_tracer_reads_the_installed_profilers_events(monkeypatch):
    """On the CPU, with an annotation named as a launch is."""
    profile, cpu = torch.profiler.profile, [torch.profiler.ProfilerActivity.CPU]
    answers = iter([True])  # for the tracer alone, and not for the profiler
    monkeypatch.setattr("torch.cuda.is_available", lambda: next(answers, False))
    monkeypatch.setattr("torch.cuda.synchronize", lambda: None)
    monkeypatch.setattr("torch.profiler.profile", lambda activities: profile(activities=cpu))
    with profiled() as trace:
        for name in "cudaLaunchKernel", "cudaGraphLaunch", "cudaEventSynchronize":
            with torch.profiler.record_function(name):
                pass
    assert (trace.operations, trace.syncs) == (2, 1)


@pytest.mark.parametrize(
    ("timed", "busy_share", "kernels"),
    [
        (True, 0.9, [Kernel(ATTENTION, 2, 0.75), Kernel("norm", 4, 0.25)]),
        (False, None, [Kernel("norm", 4, None), Kernel(ATTENTION, 2, None)]),
    ],
)
def test_kernels_rank_by_time_or_else_by_runs(timed, busy_share, kernels):
    result = Measurement("decode")
    result.add_trace(TRACE, 2, timed)
    assert (result.operations_per_step, result.syncs_per_step, result.kernels_per_step) == (3, 1, 6)
    assert (result.busy_share, result.top_kernels) == (busy_share, kernels)


def test_an_empty_trace_is_not_reported_as_no_syncs():
    result = Measurement("decode")
    result.add_trace(Trace(), 2, timed=True)
    assert result == Measurement("decode")


def test_the_table_can_be_made_from_json():
    decode = Measurement("decode", {"step_ms": 6.5}, share=0.8, limit="bandwidth")
    decode.add_trace(TRACE, 2, timed=True)
    results = [decode, Measurement("large", not_run="no room\nfor a | b")]
    stored = json.loads(json.dumps([asdict(result) for result in results]))
    rebuilt = [Measurement.from_json(fields) for fields in stored]
    assert rebuilt == results
    assert markdown_table(rebuilt).splitlines()[2:] == [
        "| decode | 6.50 ms a step | 80% of the bandwidth; busy 90% | 3 | 1"
        " | `BatchPrefill<128>(Params)` 75%, `norm` 25% |  |",
        r"| large | Not run |  |  |  |  | no room for a \| b |",
    ]


@pytest.mark.parametrize("failing", ["start", "stop", "events"])
def test_a_profiler_that_fails_costs_only_the_counts(monkeypatch, failing):
    profiler = mock.Mock(**{f"{failing}.side_effect": RuntimeError("CUPTI is not allowed")})
    monkeypatch.setattr("torch.profiler.profile", lambda **_: profiler)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.synchronize", lambda: None)
    measurement = Measurement("decode", {"step_ms": 7.0})
    with profiled() as trace:
        pass
    measurement.add_trace(trace, steps=1, timed=True)
    table = markdown_table([measurement])
    assert "7.00 ms a step" in table and "CUPTI is not allowed" in table
