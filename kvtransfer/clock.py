"""The clock that pure code is given, so that the simulator can replace it."""

from collections.abc import Callable

# Read only for durations that are reported. No decision depends on it.
Clock = Callable[[], float]
