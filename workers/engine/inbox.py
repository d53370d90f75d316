"""The engine's queue of events, and the thread that handles urgent ones during a step.

They include offers, grants, prefix fetches and ended writes, so that a hand-off does not wait for
its sender's next step.
"""

import threading
from collections.abc import Callable

from workers.core.events import Event, EventQueue, Urgency


class Inbox:
    """Any thread may `put`. Only one thread at a time handles events, so the core needs no lock.

    That is the engine's, except within `with inbox`, where it runs a step. `flush` follows each
    event that is handled there.
    """

    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush = flush
        self._events = EventQueue()
        lock = threading.Lock()
        self._has_event, self._has_urgent = threading.Condition(lock), threading.Condition(lock)
        self._handling = threading.Lock()  # held while the second thread is in the core
        self._is_in_step = self._is_closed = False
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="hand-offs", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._events)

    def put(self, event: Event, urgency: Urgency = Urgency.ORDINARY) -> None:
        with self._has_event:
            self._events.put(event, urgency)
            self._has_event.notify()
            if self._is_due():
                self._has_urgent.notify()

    def handle_queued(self) -> None:
        """Those that come meanwhile are left, so that a flood cannot keep a step from starting."""
        if not self._events:
            return
        with self._has_event:
            events = [self._events.pop() for _ in range(len(self._events))]
        for event in events:
            event()

    def wait(self, timeout_s: float) -> None:
        with self._has_event:
            self._has_event.wait_for(self._events.__len__, timeout_s)

    def __enter__(self) -> None:
        """Lend the core to the second thread."""
        # First, so that whoever puts an event after the look below wakes that thread.
        self._is_in_step = True
        if self._events.has_urgent:
            with self._has_urgent:
                self._has_urgent.notify()

    def __exit__(self, *_: object) -> None:
        """Take the core back, and raise any error that the second thread met there."""
        self._is_in_step = False
        with self._handling:
            if self._error:
                raise self._error

    def close(self) -> None:
        with self._has_urgent:
            self._is_closed = True
            self._has_urgent.notify()
        self._thread.join()

    def _is_due(self) -> bool:
        return self._is_in_step and self._events.has_urgent

    def _run(self) -> None:
        while not self._error:
            with self._has_urgent:
                self._has_urgent.wait_for(lambda: self._is_closed or self._is_due())
                if self._is_closed:
                    return
            with self._handling:
                try:
                    self._handle_one()
                except Exception as error:
                    self._error = error

    def _handle_one(self) -> None:
        with self._has_urgent:
            if not self._is_due():  # the step has ended meanwhile
                return
            event = self._events.pop()
        event()
        self._flush()
