"""Numbered messages and heartbeats, which turn every network fault into one event.

Between two `Disconnected` events, a peer's messages arrive in order with none missing. A gap or a
silence starts a new epoch, and the other end learns of that from the next message.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from msgspec import Struct

from kvtransfer.messages import Address

HEARTBEAT_S = 0.5
SILENCE_S = 5.0

M = TypeVar("M")


class Envelope(Struct, Generic[M], array_like=True):
    """A message or a heartbeat, numbered within its link's epoch."""

    sender: Address
    epoch: int
    number: int
    message: M | None  # None is a heartbeat


@dataclass(frozen=True)
class Disconnected:
    """The event that messages to or from a peer may have been lost.

    The peer may be dead, frozen, cut off or fine.
    """


@dataclass(slots=True)
class _Link:
    """The counts and times of the current epoch with one peer."""

    epoch: int
    last_received_s: float
    last_sent_s: float = float("-inf")
    sent: int = 0
    received: int = 0


class Links(Generic[M]):
    """One process's links to all of its peers. The caller supplies the network and the time."""

    def __init__(
        self,
        address: Address,
        transmit: Callable[[Address, Envelope[object]], None],
        deliver: Callable[[Address, M | Disconnected], None],
    ) -> None:
        self.peers: dict[Address, _Link] = {}
        self._address = address
        self._transmit = transmit
        self._deliver = deliver
        self._latest_epoch = 0  # over all peers, so that a forgotten one needs no entry

    def send(self, to: Address, message: object, now_s: float) -> None:
        link = self.peers.get(to) or self._open(to, self._latest_epoch + 1, now_s)
        self._transmit(to, Envelope(self._address, link.epoch, link.sent, message))
        link.sent += 1
        link.last_sent_s = now_s

    def receive(self, envelope: Envelope[M], now_s: float) -> None:
        peer = envelope.sender
        link = self.peers.get(peer)
        if link and envelope.epoch < link.epoch:
            return
        if link is None or envelope.epoch > link.epoch:
            if link:
                self._deliver(peer, Disconnected())
            link = self._open(peer, envelope.epoch, now_s)
        if envelope.number != link.received:
            self._open(peer, self._latest_epoch + 1, now_s)
            self._deliver(peer, Disconnected())
            return
        link.received += 1
        link.last_received_s = now_s
        if envelope.message is not None:
            self._deliver(peer, envelope.message)

    def tick(self, now_s: float) -> list[Address]:
        """Send the heartbeats that are due. Returns the silent peers, which are now forgotten."""
        silent = [
            peer for peer, link in self.peers.items() if now_s - link.last_received_s > SILENCE_S
        ]
        for peer in silent:
            del self.peers[peer]
            self._deliver(peer, Disconnected())
        for peer, link in self.peers.items():
            if now_s - link.last_sent_s >= HEARTBEAT_S:
                self.send(peer, None, now_s)
        return silent

    def _open(self, peer: Address, epoch: int, now_s: float) -> _Link:
        self._latest_epoch = max(self._latest_epoch, epoch)
        self.peers[peer] = _Link(epoch, now_s)
        return self.peers[peer]
