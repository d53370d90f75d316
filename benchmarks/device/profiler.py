"""The tracer for a real GPU, which reads the events of PyTorch's profiler."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from benchmarks.device.trace import Trace

# The runtime's calls start with `cuda`, and the driver's with `cu`.
_ISSUES = re.compile(r"cu(da)?(Launch(Cooperative)?Kernel|GraphLaunch|Memcpy|Memset)")
_WAITS = re.compile(r"cu(da)?((Device|Ctx|Stream|Event)Synchronize|Memcpy(?!.*Async))")
_PROFILERS_OWN_WAIT = "cudaDeviceSynchronize"


class Event(NamedTuple):
    """A call to CUDA on the host, or a kernel or a copy on the device."""

    name: str
    is_on_device: bool
    correlation: int  # shared by a call and all that it starts on the device
    start_us: float
    end_us: float


@contextmanager
def profiled() -> Iterator[Trace]:
    """Traces the block on the current GPU, which slows it. Without one the trace stays empty."""
    import torch  # here, so that the list of suites is quick to import
    from torch.profiler import ProfilerActivity, profile

    trace = Trace()
    if not torch.cuda.is_available():
        yield trace
        return
    torch.cuda.synchronize()  # or the end of an earlier step would be counted
    profiler = profile(activities=[ProfilerActivity.CUDA])
    with _noting_errors(trace):
        profiler.start()
    try:
        yield trace
    finally:
        if not trace.error:
            with _noting_errors(trace):
                profiler.stop()
                read_events(map(_event, profiler.events() or []), trace)


@contextmanager
def _noting_errors(trace: Trace) -> Iterator[None]:
    """Some sandboxes forbid profiling, which must not cost the times that were taken before."""
    try:
        yield
    except Exception as error:
        trace.error = f"The profiler failed: {error!r}"


def _event(event: Any) -> Event:
    span = event.time_range
    return Event(event.name, event.device_type.name == "CUDA", event.id, span.start, span.end)


def read_events(events: Iterable[Event], trace: Trace) -> None:
    """Fills an empty `trace`."""
    ordered = sorted(events, key=lambda event: event.start_us)
    calls = [event for event in ordered if not event.is_on_device]
    runs = [event for event in ordered if event.is_on_device]
    # The profiler leaves out most of the driver's calls, but not what they start on the device.
    issued = [call for call in calls if _ISSUES.match(call.name)] + runs
    trace.operations = len({event.correlation for event in issued})
    trace.syncs = _count_syncs([call.name for call in calls])
    for run in runs:
        trace.kernels[run.name] += 1
        run_s = (run.end_us - run.start_us) / 1e6
        trace.kernel_s[run.name] = trace.kernel_s.get(run.name, 0) + run_s
    trace.busy_share = _busy_share(runs)


def _count_syncs(calls: list[str]) -> int:
    """Waits with nothing issued between them count once, since they stall the host once."""
    calls = [name for name in calls if _ISSUES.match(name) or _WAITS.match(name)]
    while calls and calls[-1] == _PROFILERS_OWN_WAIT:  # with which it stops
        calls.pop()
    syncs, has_just_waited = 0, False
    for name in calls:
        if _ISSUES.match(name):
            has_just_waited = False
        if _WAITS.match(name) and not has_just_waited:
            syncs += 1
            has_just_waited = True
    return syncs


def _busy_share(runs: list[Event]) -> float | None:
    """`runs` are in order of their starts, and those of different streams may overlap."""
    if not runs:
        return None
    busy_us, reached_us = 0.0, runs[0].start_us
    for run in runs:
        busy_us += max(0, run.end_us - max(run.start_us, reached_us))
        reached_us = max(reached_us, run.end_us)
    return busy_us / (reached_us - runs[0].start_us) if busy_us else None
