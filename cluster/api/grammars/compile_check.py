"""A client's grammar is first compiled in a child process, since some crash llguidance."""

import contextlib
import os
import resource
import subprocess
import sys
import threading
import time
from contextvars import ContextVar
from functools import lru_cache

from llguidance import LLMatcher

from workers.system.deep_threads import deep_threads

MAX_COMPILE_S = 30
CACHED_GRAMMARS = 128
MAX_REASON_CHARACTERS = 1000
POLL_S = 0.05

# Set when nobody waits for the check any more. As an argument it would be in the cache's key.
abandoned = ContextVar[threading.Event | None]("abandoned", default=None)


class Abandoned(Exception):
    """Nobody waits for the result of the check any more."""


@lru_cache(CACHED_GRAMMARS)
def compile_error(grammar: str) -> str:
    """Why the grammar does not compile, or else "". Raises `TimeoutExpired` or `Abandoned`."""
    _check_wanted()
    deadline = time.monotonic() + MAX_COMPILE_S
    command = [sys.executable, "-P", "-m", __name__]
    pipe, ignored = subprocess.PIPE, subprocess.DEVNULL  # what it prints may quote the client
    # Not a pipe, which `communicate` stops filling once it has timed out.
    with open(os.memfd_create("grammar"), "w+b") as source:
        source.write(grammar.encode())
        source.seek(0)
        with subprocess.Popen(command, stdin=source, stdout=pipe, stderr=ignored) as child:
            try:
                reason = _output_of(child, deadline)
            finally:
                child.kill()
    if child.returncode < 0:
        return "llguidance crashes on this grammar; a number near -2^63 or below is a known cause"
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    return reason.decode().strip()[:MAX_REASON_CHARACTERS]


def _output_of(child: subprocess.Popen[bytes], deadline: float) -> bytes:
    while time.monotonic() < deadline:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.communicate(timeout=POLL_S)[0]
        _check_wanted()
    raise subprocess.TimeoutExpired(child.args, MAX_COMPILE_S)


def _check_wanted() -> None:
    if (event := abandoned.get()) and event.is_set():
        raise Abandoned


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    compiling = deep_threads(1, "compile").submit(LLMatcher.validate_grammar, sys.stdin.read())
    sys.stdout.buffer.write(compiling.result().encode())
