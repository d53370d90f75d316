"""The result of one benchmark, in a form that JSON can hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from benchmarks.device.trace import Trace

TOP_KERNELS = 8


@dataclass(frozen=True)
class Kernel:
    name: str
    runs_per_step: float
    time_share: float | None  # of the time of all kernels


@dataclass
class Measurement:
    """What was not measured is None or empty."""

    name: str
    figures: dict[str, float] = field(default_factory=dict)  # each name ends in its unit
    share: float | None = None  # the least time that the measured limit allows, over the time taken
    limit: str | None = None  # the name of that limit
    operations_per_step: float | None = None
    syncs_per_step: float | None = None
    kernels_per_step: float | None = None
    busy_share: float | None = None  # under the profiler, which slows the host
    top_kernels: list[Kernel] = field(default_factory=list)  # by time, or else by runs
    note: str | None = None  # what the reader needs in order to judge the figures
    trace_error: str | None = None  # why there are no counts
    not_run: str | None = None  # the reason

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        kernels = [Kernel(**kernel) for kernel in fields["top_kernels"]]
        return cls(**{**fields, "top_kernels": kernels})

    def add_trace(self, trace: Trace, steps: int, timed: bool) -> None:
        """Takes the counts from a trace of this many steps, and if `timed`, its times too."""
        self.trace_error = trace.error
        if trace.error or not trace.operations:  # a tracer that saw nothing has not counted zero
            return
        self.operations_per_step = trace.operations / steps
        self.syncs_per_step = trace.syncs / steps
        self.kernels_per_step = trace.kernels.total() / steps
        self.busy_share = trace.busy_share if timed else None
        total_s = sum(trace.kernel_s.values()) if timed else 0
        kernels = [
            Kernel(name, runs / steps, trace.kernel_s.get(name, 0) / total_s if total_s else None)
            for name, runs in trace.kernels.items()
        ]
        kernels.sort(
            key=lambda kernel: (kernel.time_share or 0, kernel.runs_per_step), reverse=True
        )
        self.top_kernels = kernels[:TOP_KERNELS]
