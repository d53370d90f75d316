"""Takes the writing of the log off the event loop."""

import logging
import queue
import threading
from logging.handlers import QueueHandler

MAX_WAITING_LINES = 10_000


class LogQueue(QueueHandler):
    """A handler that never blocks: a thread hands its records to `target`.

    If the target stalls, as a full pipe or a slow disk can, lines past a limit are dropped. A line
    then says how many.
    """

    def __init__(self, target: logging.Handler) -> None:
        # A finalizer or a signal handler may log during `put`, and only this queue is reentrant.
        # It is safe here, since `get` has no timeout.
        self._waiting = queue.SimpleQueue[logging.LogRecord | threading.Event]()  # noqa: TID251
        super().__init__(self._waiting)
        self._target = target
        self._dropped = 0  # only `enqueue` changes it, under the handler's lock
        threading.Thread(target=self._write, name="log", daemon=True).start()

    def enqueue(self, record: logging.LogRecord) -> None:
        if self._waiting.qsize() < MAX_WAITING_LINES:
            self._waiting.put(record)
        else:
            self._dropped += 1

    def wait_until_written(self, timeout_s: float) -> bool:
        """Wait for the lines so far. False if the time ran out."""
        written = threading.Event()
        self._waiting.put(written)
        return written.wait(timeout_s)

    def _write(self) -> None:
        reported = 0
        while True:
            entry = self._waiting.get()
            if lost := self._dropped - reported:
                reported += lost
                self._target.handle(_loss_notice(lost))
            if isinstance(entry, threading.Event):
                entry.set()
            else:
                self._target.handle(entry)


def _loss_notice(lines: int) -> logging.LogRecord:
    message = f"The log could not be written fast enough, and has lost {lines} lines"
    return logging.getLogger(__name__).makeRecord(
        __name__, logging.WARNING, __file__, 0, message, (), None
    )
