"""What a device was asked to do during a `with` block."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field


@dataclass
class Trace:
    """A tracer fills it by the time its block ends. It stays empty if nothing could be seen."""

    operations: int = 0  # that the host issued: kernel launches, copies and graph launches
    syncs: int = 0  # times that the host waited for the device
    kernels: Counter[str] = field(default_factory=Counter)  # runs, those within graphs included
    kernel_s: dict[str, float] = field(default_factory=dict)  # of all its runs; empty if not timed
    busy_share: float | None = None  # of the time from the first kernel's start to the last's end
    error: str | None = None  # why nothing could be seen


Tracer = Callable[[], AbstractContextManager[Trace]]
