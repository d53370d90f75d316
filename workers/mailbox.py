"""Messages between processes: ordered, encrypted, and never blocking the sender.

Only those who were given a mailbox's `Address` can deliver to it, since that holds its key.
"""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec
import zmq

from kvtransfer.messages import Address, Message

M = TypeVar("M")

MAX_PEERS = 16_384


class Mailbox(Generic[M]):
    """`deliver` is called on the mailbox's own thread. Call the methods from one other thread."""

    def __init__(
        self, name: str, host: str, accepts: Any, deliver: Callable[[Address, M], None]
    ) -> None:
        self._context = zmq.Context()
        self._context.max_sockets = MAX_PEERS
        self._context.linger = 0
        self._context.ipv6 = ":" in host
        self._public_key, self._secret_key = zmq.curve_keypair()
        inbox = self._context.socket(zmq.PULL)
        inbox.curve_server, inbox.curve_secretkey = True, self._secret_key
        inbox.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
        self.address = Address(name, inbox.getsockopt_string(zmq.LAST_ENDPOINT), self._public_key)
        # A client shows its public key to whoever it calls, so it must not be the one above.
        self._client_keys = zmq.curve_keypair()
        self._peers: dict[Address, zmq.Socket[bytes]] = {}
        self._encode = msgspec.msgpack.Encoder().encode
        decoder = msgspec.msgpack.Decoder(tuple[Address, accepts])
        arguments = inbox, decoder, deliver
        threading.Thread(target=_receive, args=arguments, name="mailbox", daemon=True).start()

    def send(self, to: Address, message: Message) -> None:
        socket = self._peers.get(to)
        if socket is None:
            socket = self._peers[to] = self._context.socket(zmq.PUSH)
            socket.sndhwm = 0
            socket.curve_publickey, socket.curve_secretkey = self._client_keys
            socket.curve_serverkey = to.key
            socket.connect(to.endpoint)
        try:
            socket.send(self._encode((self.address, message)), zmq.NOBLOCK)
        except zmq.Again:
            self.forget(to)  # the handshake was refused: another process has that port now

    def forget(self, peer: Address) -> None:
        if socket := self._peers.pop(peer, None):
            socket.close()

    def close(self) -> None:
        for peer in list(self._peers):
            self.forget(peer)
        self._context.term()


def _receive(
    inbox: "zmq.Socket[bytes]",
    decoder: "msgspec.msgpack.Decoder[tuple[Address, M]]",
    deliver: Callable[[Address, M], None],
) -> None:
    try:
        while True:
            deliver(*decoder.decode(inbox.recv()))
    except zmq.ContextTerminated:
        inbox.close()
