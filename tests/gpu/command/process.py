"""A group's process as the supervisor sees it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections import deque

import psutil

from tests.gpu.command.machine import ROOT

DUMP_STACKS = signal.SIGUSR1
LINES_KEPT = 150


class GroupProcess:
    """Its output goes to the folder's log as it comes, and its last lines are kept."""

    def __init__(self, group, folder):
        self.group, self._log = group, folder / "log.txt"
        self._last_lines = deque(maxlen=LINES_KEPT)
        variables = {"PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        variables["FLASHINFER_NO_DOWNLOAD"] = variables["HF_HUB_OFFLINE"] = "1"
        # Baton need not be installed, and a worker starts processes of its own for grammars.
        paths = str(ROOT), os.environ.get("PYTHONPATH")
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        if group.uses_gpu and not group.builds:
            variables["FLASHINFER_DISABLE_JIT"] = "1"  # or it could write into the running build
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.gpu.command.child", folder, json.dumps(group)],
            cwd=ROOT,
            env={"OMP_NUM_THREADS": "1", "UCX_NET_DEVICES": "lo"} | os.environ | variables,
            stdin=subprocess.PIPE,  # whose closing tells it that the supervisor has gone
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def exit_status(self):
        return self._process.poll()

    def dump_stacks(self):
        self._process.send_signal(DUMP_STACKS)

    def stop(self):
        """Ends it and all that it started. Returns its last output."""
        descendants = []
        if self.exit_status is None:  # ninja puts each compiler in a process group of its own
            with contextlib.suppress(psutil.NoSuchProcess):
                descendants = psutil.Process(self._process.pid).children(recursive=True)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        # Not for long, since a process that is stuck in the driver may never end.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.25)
        self._reader.join(0.25)
        self._process.stdin.close()
        return "".join(self._last_lines.copy())

    def _read(self):
        with self._process.stdout as output, self._log.open("a", buffering=1) as log:
            for line in output:
                self._last_lines.append(text := line.decode(errors="replace"))
                log.write(f"[{self.group.name}] {text.rstrip()}\n")
