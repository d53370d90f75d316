"""Notices an engine that hangs inside a process that otherwise runs, as on a wedged GPU."""

import time
from collections.abc import Callable

CHECK_INTERVAL_S = 1.0
STALLED_CHECKS = 30


def wait_for_stall(progress: Callable[[], int]) -> str:
    """Block for as long as `progress` keeps changing, then return a reason to exit."""
    last, unchanged = progress(), 0
    # Counting checks, not seconds, means that a pause of the whole process is not held against it.
    while unchanged < STALLED_CHECKS:
        time.sleep(CHECK_INTERVAL_S)
        current = progress()
        unchanged = unchanged + 1 if current == last else 0
        last = current
    return f"The engine made no progress for {STALLED_CHECKS * CHECK_INTERVAL_S:g} s"
