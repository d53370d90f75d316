"""How a suite of benchmarks is to be run."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.device.profiler import profiled
from benchmarks.device.trace import Tracer


@dataclass(frozen=True)
class Bench:
    tiny: bool = False  # models and loads that only show that each benchmark runs
    timed: bool = True  # if not, no limit is measured, and no time, rate or share is reported
    tracer: Tracer = profiled
    in_child: Callable[[], None] | None = None  # picklable; each spawned process calls it first
