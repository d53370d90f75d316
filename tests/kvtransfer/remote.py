"""An object that lives in a process of its own, and whose methods a test calls."""

import os
import pkgutil
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

ROOT = Path(__file__).parents[2]
ANSWER_TIMEOUT_S = 300


class Remote:
    """Builds `factory`, named as "module:function", in a new interpreter. It does not wait."""

    def __init__(self, factory, *arguments, environment=None):
        self._connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                cwd=ROOT,
                env=os.environ | (environment or {}),
                pass_fds=[theirs.fileno()],
            )
        self._connection.send((factory, arguments))

    def call(self, method, *arguments):
        self._connection.send((method, arguments))
        assert self._connection.poll(ANSWER_TIMEOUT_S), f"{method} did not return"
        result, failure = self._connection.recv()
        assert failure is None, failure
        return result

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._connection.close()


def _serve(connection):
    try:
        factory, arguments = connection.recv()
        target = pkgutil.resolve_name(factory)(*arguments)
        while True:
            method, arguments = connection.recv()
            connection.send((getattr(target, method)(*arguments), None))
    except EOFError:  # the test's process has gone
        os._exit(0)
    except Exception:
        connection.send((None, traceback.format_exc()))


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    _serve(Connection(int(sys.argv[1])))
