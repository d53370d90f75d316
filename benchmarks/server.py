"""A `baton serve` of our own, for as long as a `with` block lasts."""

import contextlib
import http.client
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BATON = str(Path(sys.executable).with_name("baton"))
START_TIMEOUT_S = 1200  # a first start on a GPU compiles kernels
STOP_TIMEOUT_S = 60


@dataclass(frozen=True)
class Server:
    process: "subprocess.Popen[bytes]"
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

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
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def serving(*arguments: str, wait: bool = True, **popen: Any) -> Iterator[Server]:
    port = free_port()
    with subprocess.Popen([BATON, "serve", *arguments, "--port", str(port)], **popen) as process:
        try:
            server = Server(process, port)
            if wait:
                server.wait_until_healthy()
            yield server
        finally:
            process.terminate()
            try:
                process.wait(STOP_TIMEOUT_S)
            finally:
                process.kill()
