"""Running a generator in a process of its own, since drivers and native libraries crash or hang."""

import contextlib
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import traceback
from typing import Any, NamedTuple

import msgspec
import psutil

TIMEOUT_S = 120.0


class ChildResult(NamedTuple):
    """What a generator yielded in a child process, and why it stopped early, if it did."""

    values: list[Any]  # as far as it got
    error: str | None


def run_in_child(generator: str, *arguments: object, timeout_s: float = TIMEOUT_S) -> ChildResult:
    """Run `generator`, written as `module:name`. Its arguments and values cross as JSON."""
    # Files, since a pipe would stay open for as long as any descendant lives.
    with tempfile.TemporaryFile() as values, tempfile.TemporaryFile() as log:
        # With -P, no module is taken from the working directory.
        command = [sys.executable, "-P", "-m", __name__, generator, json.dumps(arguments)]
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=values, stderr=log)
        try:
            error = _describe_exit(child.wait(timeout_s))
        except subprocess.TimeoutExpired:
            error = f"gave no answer in {timeout_s:g} s"
        finally:
            _kill(child)
        values.seek(0)
        log.seek(0)
        if error and (output := log.read().decode(errors="replace").strip()):
            error += f": {output.splitlines()[-1]}"
        return ChildResult([json.loads(line) for line in values if line.endswith(b"\n")], error)


def _describe_exit(status: int) -> str | None:
    if status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    return "failed" if status else None


def _kill(child: subprocess.Popen[bytes]) -> None:
    """Kill a child and its own, and wait only briefly: one stuck in a driver may never end."""
    if child.poll() is None:
        root = psutil.Process(child.pid)
        for process in root, *root.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(1)


def _run_here(generator: str, arguments: str) -> int:
    values = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # UCX logs to the standard output
    try:
        for value in pkgutil.resolve_name(generator)(*json.loads(arguments)):
            values.write(msgspec.json.encode(value) + b"\n")
    except Exception as error:
        print(*" ".join(traceback.format_exception_only(error)).split(), file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    os._exit(_run_here(*sys.argv[1:]))  # at once, whatever threads a library has left
