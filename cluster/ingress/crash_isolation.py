"""Telling a request that kills workers from those that merely ran beside it.

Each request on a worker that dies gets a strike, and is cleared by making progress. With two
strikes, a worker runs it apart from every other suspect, so that the third is its own.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from kvtransfer.messages import Address
from workers.protocol.messages import CRASH_ATTRIBUTION_S, CRASHES_TO_ISOLATE
from workers.protocol.requests import Output

MAX_CRASH_COUNT = CRASHES_TO_ISOLATE + 1
MAX_DEATHS = 16  # for one whose workers die before they can say that it runs
# Each death multiplies the progress that clears, or a few tokens before each crash would do.
PROGRESS_GROWTH = 4
# Workers often die together, and the news of the others takes a moment.
BACKOFF_S = 1.0


@dataclass
class CrashRecord:
    crash_count: int = 0
    not_before_s: float = float("-inf")
    _deaths: int = 0
    _crash_count_sent: int = 0  # with this attempt; news of an earlier death may come later
    _count_if_worker_dies: int = 0  # the strikes that it has if this attempt's worker dies
    # The same for each worker lost since it was cleared, and when. Not all will prove dead.
    _lost_on: dict[Address, tuple[int, float]] = field(default_factory=dict)
    # The tokens that each choice must yet give, or else end, to clear it. None if it is clear.
    _tokens_to_clear: dict[int, int] | None = None

    @property
    def causes_crashes(self) -> bool:
        return self.crash_count >= MAX_CRASH_COUNT or self._deaths >= MAX_DEATHS

    @property
    def is_understated(self) -> bool:
        """The attempt under way was sent before the news of a death."""
        return self.crash_count > self._crash_count_sent

    @property
    def lost_a_worker(self) -> bool:
        return bool(self._lost_on)

    def on_attempt(self, open_choices: Iterable[int]) -> None:
        # A suspect may be kept waiting, and then a death says nothing about it.
        self._crash_count_sent, self._count_if_worker_dies = (
            self.crash_count,
            0 if self.crash_count else 1,
        )
        tokens = PROGRESS_GROWTH ** max(0, self._deaths - 1)
        self._tokens_to_clear = dict.fromkeys(open_choices, tokens) if self.lost_a_worker else None

    def on_isolation_started(self) -> None:
        self._count_if_worker_dies = self._crash_count_sent + 1

    def on_loss(self, worker: Address, now_s: float) -> None:
        if self.lost_a_worker:
            self.not_before_s = now_s + BACKOFF_S
        self._lost_on[worker] = self._count_if_worker_dies, now_s

    def on_death(self, worker: Address, now_s: float) -> None:
        if worker in self._lost_on:
            crash_count, lost_s = self._lost_on[worker]
            if now_s - lost_s > CRASH_ATTRIBUTION_S:  # the worker may have gone on to another trial
                crash_count = min(crash_count, CRASHES_TO_ISOLATE)
            self.crash_count = max(self.crash_count, crash_count)
            self._deaths += 1

    def on_output(self, output: Output) -> bool:
        """Whether this ends a trial, which the worker waits to hear."""
        if self._tokens_to_clear is None:
            return False
        remaining = self._tokens_to_clear.pop(output.choice, 0) - len(output.samples)
        if remaining > 0 and not output.finish:
            self._tokens_to_clear[output.choice] = remaining
        if self._tokens_to_clear:
            return False
        self._lost_on, self._tokens_to_clear, self.crash_count, self._count_if_worker_dies = (
            {},
            None,
            0,
            1,
        )
        return self._crash_count_sent > 0

    def on_stopped(self, choice: int) -> None:
        if self._tokens_to_clear:
            self._tokens_to_clear.pop(choice, None)
