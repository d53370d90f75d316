"""CUDA graphs. A capture runs nothing, and freezes each address and each scalar."""

import contextlib
import weakref

from tests.emulated_gpu.card import Violation, call_site, card
from tests.emulated_gpu.memory import allocator, poison
from tests.emulated_gpu.streams import Command, synchronize, thread


class GraphPool:
    """The memory that some graphs share. Its peak stays reserved while any of them lives."""

    def __init__(self):
        self._used = self._size = 0
        # The backing of each tensor made in a capture, while the host still holds that tensor.
        self.results = weakref.WeakKeyDictionary()

    def take(self, size):
        allocator.take(growth := max(0, self._used + size - self._size))
        self._used, self._size = self._used + size, self._size + growth

    def give_back(self, size):
        self._used -= size

    def __del__(self):
        allocator.give_back(self._size)


class CUDAGraph:
    def __init__(self):
        self.pool = None
        self._commands = []
        # A graph keeps no tensor alive. These are the others' that it uses, and where it does.
        self._borrowed = {}

    def record(self, command, allocations):
        self._commands.append(command)
        for allocation in allocations:
            if allocation.source is not self.pool and allocation.size:
                self._borrowed.setdefault(weakref.ref(allocation), command.site)

    def replay(self):
        for allocation, site in self._borrowed.items():
            if allocation() is None:
                raise Violation("a graph reads freed memory, which it captured", site)
        card.activity.note_launch("graph", [command.name for command in self._commands])
        results, commands = list(self.pool.results.values()), self._commands

        def run():
            # The pool's other graphs may have their results where this one has its scratch.
            for backing in results:
                poison(backing)
            for command in commands:
                command.execute()

        is_collective = any(command.is_collective for command in commands)
        thread.stream.submit(Command("graph", run, call_site(), is_collective))


@contextlib.contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    synchronize()
    allocator.empty_cache()
    graph.pool = pool or GraphPool()
    thread.capture = graph
    try:
        yield
    finally:
        thread.capture = None
