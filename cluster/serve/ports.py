"""Lets one application's ingresses share a port, and nobody else.

SO_REUSEPORT admits any process of the same user. So the rest is told by abstract Unix sockets,
which like ports belong to a network namespace, and vanish with their process.
"""

import errno
import secrets
import socket
import time
from hashlib import sha256
from pathlib import Path

from cluster.api.http.server import listen
from workers.config.errors import StartupError

LOCK_TIMEOUT_S = 10
_LOCK_POLL_S = 0.01


def reserve_port(host: str, port: int) -> socket.socket:
    """Return a socket that keeps a second `baton serve` off the port for as long as it is open.

    This holds even before the first one listens.
    """
    listen(host, port, shared=False).close()
    if reservation := _claim(f"baton/{port}/reserved/{_digest(host)}"):
        return reservation
    raise _in_use(host, port)


class SharedPort:
    """A listener on a port that only other listeners with the same `owner` may have too."""

    def __init__(self, host: str, port: int, owner: str) -> None:
        prefix = f"baton/{port}/shared/{_digest(owner)}/"
        with _lock_port(host, port):
            if f"@{prefix}".encode() not in Path("/proc/net/unix").read_bytes():
                listen(host, port, shared=False).close()  # the owner's first needs a free port
            self.listener = listen(host, port, shared=True)
            self._membership = _claim(prefix + secrets.token_hex(8))

    def close(self) -> None:
        self.listener.close()
        if self._membership:
            self._membership.close()


def _lock_port(host: str, port: int) -> socket.socket:
    """Take the port's lock, without which two servers could both find the port free."""
    deadline_s = time.monotonic() + LOCK_TIMEOUT_S
    while not (lock := _claim(f"baton/{port}/turn")):
        if time.monotonic() > deadline_s:
            raise _in_use(host, port)
        time.sleep(_LOCK_POLL_S)
    return lock


def _claim(name: str) -> socket.socket | None:
    """Bind an abstract socket, or return None if its name is taken. It never listens."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0{name}")
    except OSError as error:
        claim.close()
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    return claim


def _digest(text: str) -> str:
    return sha256(text.encode(errors="replace")).hexdigest()[:16]


def _in_use(host: str, port: int) -> StartupError:
    return StartupError(f"cannot listen on host {host!r}, port {port}: in use by another server")
