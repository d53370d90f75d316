"""What an ingress keeps of each request until it has ended."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf

from cluster.ingress.crash_isolation import CrashRecord
from cluster.routing.router import Route
from cluster.telemetry.stopwatch import Stopwatch
from workers.protocol.requests import Output, Request


@dataclass(frozen=True)
class Failure:
    """The request has ended unfinished."""

    reason: str
    status: int = 503


Listener = Callable[[Output | Failure], None]


@dataclass(eq=False)
class OpenRequest:
    """A request with its tokens so far, and its present attempt on a worker."""

    request: Request
    listener: Listener
    outputs: dict[int, list[int]]  # of the choices that are still open
    watch: Stopwatch | None
    crashes: CrashRecord = field(default_factory=CrashRecord)
    attempts: int = 0
    route: Route | None = None  # None between attempts
    idle_since_s: float = 0.0
    paused: bool = False
    next_migration_s: float = -inf  # no migration is tried before this

    @property
    def attempt_id(self) -> str:
        """An id for each attempt, so that late tokens of an earlier one are never taken."""
        return f"{self.request.id}#{self.attempts}"
