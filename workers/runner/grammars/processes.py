"""The engine's ends of the sockets to grammar processes. Nothing here ever blocks."""

import socket
import subprocess
import sys
from pathlib import Path

import msgspec
from msgspec import Struct

from workers.protocol.messages import ModelLimits
from workers.runner.grammars.messages import LENGTH, Reply, frame

READ_BYTES = 1 << 16
_decode = msgspec.msgpack.Decoder(Reply).decode


class ForkServer:
    """The engine's handle on the process that forks one grammar process for each API call.

    It starts on first use, since most CPU workers need never spend its memory.
    """

    def __init__(self, folder: Path, limits: ModelLimits) -> None:
        numbers = map(str, [limits.vocab_size, *sorted(limits.eos_tokens)])
        module = "workers.runner.grammars.server"
        self._command = [sys.executable, "-P", "-m", module, str(folder), *numbers]
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def start(self) -> socket.socket:
        """Start the server, or replace it if it has died. Returns its control socket."""
        if not self._running or self._running[0].poll() is not None:
            self.close()
            ours, theirs = socket.socketpair()
            with theirs:  # what llguidance prints may quote the client
                silent = subprocess.DEVNULL
                process = subprocess.Popen(
                    self._command, stdin=theirs.fileno(), stdout=silent, stderr=silent
                )
            ours.setblocking(False)
            self._running = process, ours
        return self._running[1]

    def fork(self) -> "Channel":
        """Start a grammar process. Raises `BlockingIOError` while too many wait to be forked."""
        control = self.start()
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(control, [b"."], [theirs.fileno()])
            except OSError:
                ours.close()
                raise
        return Channel(ours)

    def close(self) -> None:
        if self._running:
            (process, control), self._running = self._running, None
            control.close()
            process.kill()
            process.wait()


class Channel:
    """A non-blocking connection to one grammar process. Closing the socket ends the process."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.unsent = bytearray()
        self._unread = bytearray()

    def put(self, message: Struct) -> None:
        self.unsent += frame(message)

    def flush(self) -> None:
        try:
            del self.unsent[: self.socket.send(self.unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self.unsent.clear()  # `receive` tells why

    def receive(self) -> list[Reply]:
        """Return the replies that have come. If the process has ended, the last is an error."""
        unread, replies, is_closed = self._unread, [], True
        try:
            while data := self.socket.recv(READ_BYTES):
                unread += data
        except BlockingIOError:
            is_closed = False
        except ConnectionError:
            pass
        while len(unread) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(unread)[0]
            if len(unread) < end:
                break
            replies.append(_decode(unread[LENGTH.size : end]))
            del unread[:end]
        if is_closed:
            replies.append(Reply(error="its process has died"))
        return replies
