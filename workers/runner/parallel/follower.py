"""A rank other than the first, and the leader's handle to it.

They talk over a socket in the worker's private folder. Either takes its closing as the end.
"""

import contextlib
import os
import pickle
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Client, Connection, Listener
from multiprocessing.reduction import recv_handle, send_handle
from operator import methodcaller
from typing import Literal, NamedTuple

from kvtransfer.layout import Slices
from kvtransfer.messages import Address
from kvtransfer.transport import TransportEvent, Write
from workers.core.cache.host_tier import HostCopy
from workers.runner.disk.staging import Staging
from workers.runner.host_memory import HostCopyEnded
from workers.runner.parallel.rank import LoadedRank
from workers.runner.parallel.relay import RelayedCall

SOCKET = "leader"

RankEvent = TransportEvent | HostCopyEnded | Literal["drain", "lost"]


class _Hello(NamedTuple):
    """A follower's first message."""

    rank: int
    pid: int
    agent_metadata: bytes
    slices: Slices


class Follower:
    """Repeats the leader's forward passes, writes and host copies on its own heads."""

    def __init__(self, loaded: LoadedRank) -> None:
        self._sending = threading.Lock()
        self.transport = transport = loaded.transport(secrets.token_hex(8), self._report)
        self._host_memory = loaded.host_memory(self._report)
        self.write, self.forget = transport.write, transport.forget
        self.replace_agent = transport.replace_agent
        self.copy, self.repeat = self._host_memory.start, loaded.relay.repeat
        loaded.ranks.all_reduce_min(0)  # after which the leader is listening
        self._leader = Client(str(loaded.rank_info.folder / SOCKET))
        self._report(
            _Hello(loaded.rank_info.rank, os.getpid(), transport.agent_metadata, loaded.slices)
        )
        if loaded.capacity.disk_batch_blocks:
            loaded.staging(self._host_memory, recv_handle(self._leader)).close()

    def run(self) -> None:
        """Returns once the leader has gone."""
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                self._leader.recv()(self)

    def drain(self) -> None:
        self._report("drain")

    def close(self) -> None:
        _hang_up(self._leader)
        self.transport.close()
        self._host_memory.close()

    def _report(self, event: RankEvent | _Hello) -> None:
        with self._sending, contextlib.suppress(ConnectionError):
            self._leader.send(event)


class RemoteRank:
    """The leader's handle to a follower, and that rank's `Transport`. A thread calls `report`."""

    def __init__(self, connection: Connection, report: Callable[[int, RankEvent], None]) -> None:
        hello: _Hello = connection.recv()
        self.rank, self.pid, self.agent_metadata, self.slices = hello
        self._connection, self._report = connection, report
        self._sending = threading.Lock()  # a write may start while a step is being relayed
        threading.Thread(target=self._listen, name=f"rank-{self.rank}", daemon=True).start()

    def write(self, write: Write) -> None:
        self._send(methodcaller("write", write))

    def forget(self, peer: Address) -> None:
        self._send(methodcaller("forget", peer))

    def replace_agent(self) -> None:
        self._send(methodcaller("replace_agent"))

    def copy(self, copy: HostCopy) -> None:
        self._send(methodcaller("copy", copy))

    def share(self, staging: Staging) -> None:
        """A follower of a worker with a disk tier waits for this before any other call."""
        send_handle(self._connection, staging.file, self.pid)

    def close(self) -> None:
        _hang_up(self._connection)

    def send_pickled(self, call: bytes) -> None:
        with self._sending:
            self._connection.send_bytes(call)

    def _send(self, call: methodcaller) -> None:
        self.send_pickled(pickle.dumps(call))

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                event = self._connection.recv()
                self._report(self.rank, event)
        self._report(self.rank, "lost")


def lead(loaded: LoadedRank, report: Callable[[int, RankEvent], None]) -> list[RemoteRank]:
    """Waits for the followers, which from then on repeat the leader's calls."""
    if (others := loaded.rank_info.tp_size - 1) == 0:
        return []
    with Listener(str(loaded.rank_info.folder / SOCKET), backlog=others) as listener:
        loaded.ranks.all_reduce_min(0)
        followers = [RemoteRank(listener.accept(), report) for _ in range(others)]
    loaded.relay.tell = lambda call: _tell(followers, call)
    return sorted(followers, key=lambda follower: follower.rank)


def _tell(followers: Sequence[RemoteRank], call: RelayedCall) -> None:
    message = pickle.dumps(methodcaller("repeat", call))
    for follower in followers:
        follower.send_pickled(message)


def _hang_up(connection: Connection) -> None:
    """Closing it would not wake the thread that reads it."""
    with socket.socket(fileno=os.dup(connection.fileno())) as end:
        end.shutdown(socket.SHUT_RDWR)
