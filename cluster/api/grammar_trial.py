"""A client's grammar is first compiled in a child process, since some crash llguidance."""

import resource
import subprocess
import sys
from functools import lru_cache

from llguidance import LLMatcher

from workers.deep_threads import deep_threads

MAX_COMPILE_S = 30
REMEMBERED_GRAMMARS = 128
MAX_REASON_CHARACTERS = 1000


@lru_cache(REMEMBERED_GRAMMARS)
def fault_of(grammar: str) -> str:
    """Empty if it compiles. Raises `subprocess.TimeoutExpired`."""
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=grammar.encode(),
        capture_output=True,  # what llguidance prints may quote the client
        timeout=MAX_COMPILE_S,
    )
    if child.returncode < 0:
        return "llguidance crashes on this grammar; a number near -2^63 or below is a known cause"
    child.check_returncode()
    return child.stdout.decode().strip()[:MAX_REASON_CHARACTERS]


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    trial = deep_threads(1, "trial").submit(LLMatcher.validate_grammar, sys.stdin.read())
    sys.stdout.buffer.write(trial.result().encode())
