"""The ingress's half of crash isolation: tells a request that kills workers from bystanders.

When a worker dies, the crash count of each request on it goes up, and progress resets the count. At
a count of two, a worker runs the request in isolation from every other one that has a count. So a
third crash is the request's own, and the request fails.

The blame can be wrong in two ways: a request with no count may share the isolated one's worker,
and a frozen ingress may miss that the worker has gone on to isolate the next request. A death that
is reported over `CRASH_ATTRIBUTION_S` after the link broke never counts as the third, so only
`MAX_DEATHS` ends a request whose workers always die that way.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from kvtransfer.messages import Address
from workers.protocol.messages import CRASH_ATTRIBUTION_S, CRASHES_TO_ISOLATE
from workers.protocol.requests import Output

MAX_CRASH_COUNT = CRASHES_TO_ISOLATE + 1
MAX_DEATHS = 16  # bounds a request whose workers die before they can say that it runs
# Each death multiplies the progress that resets the count, or a few tokens before each
# crash would earn endless attempts.
PROGRESS_GROWTH = 4
# Workers often die together, and the other deaths take a moment to be noticed.
BACKOFF_S = 1.0


@dataclass
class CrashRecord:
    """One request's record of the workers that were lost or died while they ran it."""

    crash_count: int = 0
    not_before_s: float = float("-inf")
    _deaths: int = 0
    _crash_count_sent: int = 0  # with this attempt; an earlier death may be confirmed later
    _count_if_worker_dies: int = 0  # the crash count, should this attempt's worker die
    # For each worker lost since the last reset: that count, and when. Not all will prove dead.
    _lost_on: dict[Address, tuple[int, float]] = field(default_factory=dict)
    # The tokens that each choice must yet give, or else end, to reset the count. None once reset.
    _tokens_to_clear: dict[int, int] | None = None

    @property
    def causes_crashes(self) -> bool:
        return self.crash_count >= MAX_CRASH_COUNT or self._deaths >= MAX_DEATHS

    @property
    def is_understated(self) -> bool:
        """True if the crash count has risen since the current attempt was sent."""
        return self.crash_count > self._crash_count_sent

    @property
    def lost_a_worker(self) -> bool:
        """True if an earlier attempt lost its worker, and no progress has cleared that."""
        return bool(self._lost_on)

    def on_attempt(self, open_choices: Iterable[int]) -> None:
        self._crash_count_sent = self.crash_count
        # A request with a crash count may be kept waiting, and then a death says nothing about it.
        self._count_if_worker_dies = 0 if self.crash_count else 1
        tokens = PROGRESS_GROWTH ** max(0, self._deaths - 1)
        self._tokens_to_clear = dict.fromkeys(open_choices, tokens) if self.lost_a_worker else None

    def on_isolation_started(self) -> None:
        self._count_if_worker_dies = self._crash_count_sent + 1

    def on_loss(self, worker: Address, now_s: float) -> None:
        """Note that contact with the request's worker was lost. It may not be dead."""
        if self.lost_a_worker:
            self.not_before_s = now_s + BACKOFF_S
        self._lost_on[worker] = self._count_if_worker_dies, now_s

    def on_death(self, worker: Address, now_s: float) -> None:
        """Note that a worker is confirmed dead. It counts only if this request lost it."""
        if worker in self._lost_on:
            crash_count, lost_s = self._lost_on[worker]
            if now_s - lost_s > CRASH_ATTRIBUTION_S:  # it may have isolated another request since
                crash_count = min(crash_count, CRASHES_TO_ISOLATE)
            self.crash_count = max(self.crash_count, crash_count)
            self._deaths += 1

    def on_output(self, output: Output) -> bool:
        """Count progress. True if that ends the isolation, which the worker must be told."""
        if self._tokens_to_clear is None:
            return False
        remaining = self._tokens_to_clear.pop(output.choice, 0) - len(output.samples)
        if remaining > 0 and not output.finish:
            self._tokens_to_clear[output.choice] = remaining
        if self._tokens_to_clear:
            return False
        self.crash_count = 0
        self._count_if_worker_dies = 1
        self._lost_on = {}
        self._tokens_to_clear = None
        return self._crash_count_sent > 0

    def on_stopped(self, choice: int) -> None:
        if self._tokens_to_clear:
            self._tokens_to_clear.pop(choice, None)
