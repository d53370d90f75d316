"""Checks finished answers against their schemas, in child processes and within a budget."""

import asyncio
import contextlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from queue import LifoQueue
from subprocess import DEVNULL, PIPE, Popen
from typing import Any, NamedTuple

# Seconds on a CPU, for one answer. Most need under a millisecond. One that outlasts the first
# budget starts again in other processes, so that slow checks wait only for each other.
QUICK_BUDGET_S = 0.05
MAX_CHECK_S = 2.0
PROCESSES_PER_POOL = 2  # each takes about 20 MiB


class SchemaCheck(NamedTuple):
    """A text that must be JSON which fits a schema."""

    subject: str  # as an error names it
    schema: dict[str, Any] | str
    text: str


class _ValidatorProcess:
    """A validator's process, which starts when it is first needed and ends with its input."""

    def __init__(self) -> None:
        self._process: Popen[bytes] | None = None

    def started(self) -> Popen[bytes]:
        if self._process and self._process.poll() is not None:
            self._close(self._process)
        if not self._process:
            command = [sys.executable, "-P", "-m", f"{__package__}.validator"]
            # What it prints on a crash may quote the client.
            self._process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
        return self._process

    def ask(self, job: bytes) -> str | None:
        """The violation, "" if there is none, or None if the process ran out of time or died."""
        process = self.started()
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(job + b"\n")
            process.stdin.flush()
        if (line := process.stdout.readline()).endswith(b"\n"):
            violation: str | None = json.loads(line)
            return violation
        self._close(process)
        return None

    def _close(self, process: Popen[bytes]) -> None:
        process.kill()
        process.communicate()
        self._process = None


class _ValidatorPool:
    """A few validator processes, each driven by a thread."""

    def __init__(self, name: str) -> None:
        self._threads = ThreadPoolExecutor(PROCESSES_PER_POOL, name)
        # The last one used comes first, so a second starts only when two are needed at once.
        self._idle = LifoQueue[_ValidatorProcess]()
        for _ in range(PROCESSES_PER_POOL):
            self._idle.put(_ValidatorProcess())
        self._is_warm = False

    def warm_up(self) -> None:
        if not self._is_warm:
            self._is_warm = True
            self._threads.submit(self._run, [], MAX_CHECK_S)

    async def violation(self, checks: list[SchemaCheck], budget_s: float) -> str | None:
        return await asyncio.wrap_future(self._threads.submit(self._run, checks, budget_s))

    def _run(self, checks: list[SchemaCheck], budget_s: float) -> str | None:
        schemas = {id(check.schema): check.schema for check in checks}  # each only once
        texts = {key: s if isinstance(s, str) else json.dumps(s) for key, s in schemas.items()}
        entries = [(subject, str(id(schema)), text) for subject, schema, text in checks]
        child = self._idle.get()
        try:
            return child.ask(json.dumps([budget_s, texts, entries]).encode())
        finally:
            self._idle.put(child)


_quick, _slow = _ValidatorPool("checks"), _ValidatorPool("slow checks")


def warm_up() -> None:
    """Start a process while the first answer is being generated."""
    _quick.warm_up()


async def first_violation(checks: list[SchemaCheck]) -> str:
    """A sentence that says what is wrong. Empty if every text fits its schema."""
    for pool, budget_s in (_quick, QUICK_BUDGET_S), (_slow, MAX_CHECK_S):
        if (violation := await pool.violation(checks, budget_s)) is not None:
            return violation
    return f"the answer could not be checked against its schema within {MAX_CHECK_S:g} s"
