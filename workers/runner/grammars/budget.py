"""Limits the CPU time of one API call's grammar. Waiting on a busy machine does not count."""

import fcntl
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

COMPILE_S = 60.0
STEP_S = 0.05  # for the masks of one step
MASK_S = 0.005  # or for each of them, if that is more
RESERVE_S = 5.0  # for steps that take more. Those that take less refill it.
CHECK_EVERY_S = 0.25
KILL_AFTER_S = 5.0  # past the budget
LOW_PRIORITY = 10

COMPILE_EXCEEDED = f"it did not compile within {COMPILE_S:g} s of CPU time"
MASKS_EXCEEDED = (
    f"its masks are over their budget of CPU time, which is {1000 * STEP_S:g} ms a step or"
    f" {1000 * MASK_S:g} ms a choice, with {RESERVE_S:g} s in reserve; it may be ambiguous"
)


class Budget:
    """Enforces the limits on CPU time inside one grammar process.

    Make it on the main thread, which runs the checks while another thread does the work.
    `slow_lane` is a lock file that all of a worker's grammar processes share.
    """

    def __init__(self, slow_lane: IO[bytes], on_exceeded: Callable[[str], None]) -> None:
        self._slow_lane, self._on_exceeded = slow_lane, on_exceeded
        self._reserve_s = RESERVE_S
        self._deadline: tuple[float, str] | None = None
        self._thread = 0
        signal.signal(signal.SIGPROF, lambda *_: self._check())

    @contextmanager
    def compiling(self) -> Iterator[None]:
        with self._limited(COMPILE_S, COMPILE_EXCEEDED):
            yield

    @contextmanager
    def masking(self, masks: int, resumed_tokens: int) -> Iterator[None]:
        """Limit the time of one step's masks.

        Each resumed token is allowed a step's time, as it had on the worker that generated it.
        """
        allowed_s = self._reserve_s + max(STEP_S, masks * MASK_S) + resumed_tokens * STEP_S
        began_s = time.thread_time()
        with self._limited(allowed_s, MASKS_EXCEEDED):
            yield
        self._reserve_s = min(RESERVE_S, allowed_s - (time.thread_time() - began_s))
        if self._reserve_s < 0:
            self._on_exceeded(MASKS_EXCEEDED)

    @contextmanager
    def _limited(self, seconds: float, reason: str) -> Iterator[None]:
        if not self._thread:
            self._thread = threading.get_native_id()
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPROF])  # it must wake the main one
        self._deadline = time.process_time() + seconds, reason
        signal.setitimer(signal.ITIMER_PROF, CHECK_EVERY_S, CHECK_EVERY_S)
        # This one kills the process, should llguidance hold the GIL and so keep the checks away.
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds + KILL_AFTER_S)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.setitimer(signal.ITIMER_PROF, 0)
            self._deadline = None
            fcntl.lockf(self._slow_lane, fcntl.LOCK_UN)

    def _check(self) -> None:
        if not (deadline := self._deadline):
            return
        if time.process_time() > deadline[0]:
            self._on_exceeded(deadline[1])
        # One slow call at a time keeps its priority, so that many cannot take the engine's cores.
        try:
            fcntl.lockf(self._slow_lane, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            priority = max(LOW_PRIORITY, os.getpriority(os.PRIO_PROCESS, self._thread))
            os.setpriority(os.PRIO_PROCESS, self._thread, priority)
        if not self._deadline:  # the work ended meanwhile
            fcntl.lockf(self._slow_lane, fcntl.LOCK_UN)
