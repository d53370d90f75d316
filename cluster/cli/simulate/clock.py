"""Simulated time."""

import heapq
from collections.abc import Callable
from itertools import count


class Clock:
    """A queue of timed actions. Those of equal time run in the order in which they were added."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()

    def at(self, time_s: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time_s, next(self._order), action))

    def run(self, before_each: Callable[[], None]) -> None:
        while self._events:
            self.now_s, _, action = heapq.heappop(self._events)
            before_each()
            action()
