"""Streams and events. Nothing in a stream runs until the host waits for it."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch

from tests.emulated_gpu.card import CUDA, Violation, call_site, card


class Command(NamedTuple):
    name: str
    run: Callable[[], object]
    site: str
    # Another rank waits for it, and a follower never synchronizes. So it runs as it is launched.
    is_collective: bool = False

    def execute(self):
        try:
            self.run()
        except Exception as error:
            if isinstance(error, Violation):
                raise
            raise Violation(f"{self.name} failed on the device: {error!r}", self.site) from error


class Stream:
    """As those of PyTorch's pool, it is in no order with the default stream."""

    device, cuda_stream = CUDA, 0

    def __init__(self, device=None, priority=0):
        self._queue = deque()
        self._running = threading.RLock()
        self.submitted = self.completed = 0
        self._submitting = threading.Lock()

    def submit(self, command):
        if command.is_collective:
            self.run_until(self.submitted)
            with torch.inference_mode():
                command.execute()
            return
        with self._submitting:
            self._queue.append(command)
            self.submitted += 1
            _used_streams.add(self)

    def run_until(self, count):
        with self._running, torch.inference_mode():
            while self.completed < count:
                try:
                    self._queue.popleft().execute()
                finally:
                    self.completed += 1

    def query(self):
        return self.completed == self.submitted

    def synchronize(self):
        note_sync("a stream's synchronize")
        self.run_until(self.submitted)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        stream, count = event.stream, event.count
        if stream is not self:
            self.submit(Command("wait", lambda: stream.run_until(count), call_site()))

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


_used_streams = set()
default_stream = Stream()


class _ThreadState(threading.local):
    stream = default_stream
    capture = None  # the graph that this thread is capturing
    # PyTorch's switch is for the whole process, but the host tier's thread is meant to wait.
    forbids_syncs = False


thread = _ThreadState()


class Event:
    """It has no clock, and it never completes by being polled."""

    def __init__(self, enable_timing=False, blocking=False):
        self.stream, self.count = default_stream, 0

    def record(self, stream=None):
        self.stream = stream or thread.stream
        # A command of its own, as work that has just been launched has not ended.
        self.stream.submit(Command("event", lambda: None, ""))
        self.count = self.stream.submitted

    def query(self):
        return self.count <= self.stream.completed

    def wait(self, stream=None):
        (stream or thread.stream).wait_event(self)

    def synchronize(self):
        # As on a card, PyTorch's sync debug mode does not see this.
        note_sync("an event's synchronize", is_debugged=False)
        self.stream.run_until(self.count)


def submit(name, run, allocations=(), is_collective=False):
    """Launches work, or records it if a graph is being captured."""
    command = Command(name, run, call_site(), is_collective)
    if thread.capture:
        thread.capture.record(command, allocations)
        return
    card.activity.note_launch(name, [name])
    thread.stream.submit(command)


def note_sync(cause, is_debugged=True):
    if thread.capture:
        raise Violation(f"a sync while a graph is captured: {cause}")
    if thread.forbids_syncs and is_debugged:
        raise Violation(f"a hidden sync: {cause}")
    card.activity.note_sync()


def wait_for_stream(cause):
    """A sync that an operation makes by itself."""
    note_sync(cause)
    thread.stream.run_until(thread.stream.submitted)


def synchronize(device=None):
    note_sync("the device's synchronize")
    for stream in _used_streams.copy():
        stream.run_until(stream.submitted)


@contextlib.contextmanager
def use_stream(stream):
    before, thread.stream = thread.stream, stream
    try:
        yield
    finally:
        thread.stream = before
