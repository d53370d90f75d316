"""The processes that one process has started, directly or not."""

import contextlib
from collections.abc import Callable

import psutil

_EXIT_TIMEOUT_S = 5


class Descendants:
    """Tracks the descendants of a process, so that all of them can be killed.

    It remembers them, because one whose parent dies is given to another, and leaves the tree.
    """

    def __init__(self, root: psutil.Process) -> None:
        self._root = root
        self._known: set[psutil.Process] = set()

    def record(self) -> None:
        found = set(self._root.children(recursive=True))
        for orphan in self._known - found:
            with contextlib.suppress(psutil.NoSuchProcess):  # also if its pid has been reused
                found.update([orphan, *orphan.children(recursive=True)])
        self._known = found

    def kill(self, disconnect: Callable[[], None] | None = None) -> None:
        """Call `disconnect`, then kill them all. Ray's own shutdown leaves its workers alive."""
        self.record()
        processes = self._known
        if disconnect:
            disconnect()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=_EXIT_TIMEOUT_S)
