"""The receiving side: reserve on an offer, and keep the blocks until no write can reach them."""

from dataclasses import dataclass
from typing import Protocol

from kvtransfer.layout import Placement
from kvtransfer.messages import Address, Ask, Cancel, Done, Grant, Offer, Stopped, ToReceiver
from kvtransfer.transport import Outbox


class Destination(Protocol):
    """Where one transfer lands."""

    def reserve(self) -> Placement | None:
        """Hold every block that is needed, and name the empty ones. None refuses the offer."""

    def land(self, cached_tokens: int) -> None:
        """Every block is filled, and now belongs to the destination."""

    def fail(self, reason: str) -> None:
        """The KV will not come. What was reserved stays so until `release`."""

    def release(self) -> None:
        """Nothing can write to the reserved blocks any more."""


@dataclass
class _Transfer:
    sender: Address
    destination: Destination
    reserved: bool = False
    wanted: bool = True  # a reserved transfer that is no longer wanted is in quarantine


class Receiver:
    def __init__(self, memory: bytes, outbox: Outbox) -> None:
        self._memory = memory
        self._outbox = outbox
        self._transfers: dict[str, _Transfer] = {}
        self.bytes_received = 0

    def ask(self, sender: Address, ask: Ask, destination: Destination) -> None:
        self._transfers[ask.transfer] = _Transfer(sender, destination)
        self._outbox.send(sender, ask)

    def cancel(self, transfer_id: str) -> None:
        transfer = self._transfers[transfer_id]
        self._outbox.send(transfer.sender, Cancel(transfer_id))
        transfer.wanted = False
        if not transfer.reserved:
            del self._transfers[transfer_id]

    def on_sender_lost(self, sender: Address) -> None:
        for transfer_id, transfer in list(self._transfers.items()):
            if transfer.sender == sender:
                self._on_stopped(transfer, Stopped(transfer_id, "the sender is gone", quiet=False))

    def on_message(self, message: ToReceiver) -> None:
        transfer = self._transfers.get(message.transfer)
        if transfer is None:
            return  # it crossed our Cancel
        match message:
            case Offer():
                self._on_offer(transfer, message)
            case Done():
                self._on_done(transfer, message)
            case Stopped():
                self._on_stopped(transfer, message)

    def _on_offer(self, transfer: _Transfer, offer: Offer) -> None:
        blocks = transfer.destination.reserve()
        if blocks is None:
            self.cancel(offer.transfer)
        else:
            transfer.reserved = True
            self._outbox.send(transfer.sender, Grant(offer.transfer, blocks, self._memory))

    def _on_done(self, transfer: _Transfer, done: Done) -> None:
        del self._transfers[done.transfer]
        self.bytes_received += done.bytes_written
        if transfer.wanted:
            transfer.destination.land(done.cached_tokens)
        else:
            transfer.destination.release()

    def _on_stopped(self, transfer: _Transfer, stopped: Stopped) -> None:
        if stopped.quiet or not transfer.reserved:
            del self._transfers[stopped.transfer]
            transfer.destination.release()
        if transfer.wanted:
            transfer.wanted = False
            transfer.destination.fail(stopped.reason)
