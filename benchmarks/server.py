"""A server of our own, for as long as a `with` block lasts."""

import contextlib
import http.client
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

BATON = str(Path(sys.executable).with_name("baton"))
START_TIMEOUT_S = 1200  # a first start on a GPU compiles kernels
STOP_TIMEOUT_S = 60
# Below those that the kernel hands out, of which Ray takes many before a server binds its own.
PORTS = range(20_000, 32_768)


@dataclass(frozen=True)
class Server:
    process: "subprocess.Popen[bytes]"
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def processes(self) -> list[psutil.Process]:
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def memory_bytes(self) -> int:
        """A page that several processes share counts once."""
        return sum(process.memory_full_info().pss for process in self.processes())

    def wait_until_healthy(self) -> None:
        deadline_s = time.monotonic() + START_TIMEOUT_S
        while self.process.poll() is None and time.monotonic() < deadline_s:
            connection = http.client.HTTPConnection("127.0.0.1", self.port)
            with contextlib.suppress(OSError), contextlib.closing(connection):
                connection.request("GET", "/health")
                if connection.getresponse().status == 200:
                    return
            time.sleep(0.25)
        raise RuntimeError("the server did not become healthy")


def free_port() -> int:
    for _ in range(100):
        port = secrets.choice(PORTS)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("no port is free")


@contextlib.contextmanager
def serving(*arguments: str, wait: bool = True, **popen: Any) -> Iterator[Server]:
    with running([BATON, "serve", *arguments], **popen) as server:
        if wait:
            server.wait_until_healthy()
        yield server


@contextlib.contextmanager
def running(command: list[str], **popen: Any) -> Iterator[Server]:
    port = free_port()
    with subprocess.Popen([*command, "--port", str(port)], **popen) as process:
        try:
            yield Server(process, port)
        finally:
            process.terminate()
            try:
                process.wait(STOP_TIMEOUT_S)
            finally:
                process.kill()
