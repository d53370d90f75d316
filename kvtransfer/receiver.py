"""The receiving side: reserve on an offer, and keep the blocks until no write can reach them.

Blocks of a transfer that did not complete are in quarantine. That ends when the sender says that
every write has ended cleanly, or else once both ways in are shut:

- our connections, by replacing the NIXL agent that they belong to;
- direct copies, by the sender being elsewhere, dead, or having said that it makes no more.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from kvtransfer.layout import BlockMap
from kvtransfer.messages import (
    Address,
    Cancel,
    Done,
    FetchPrefix,
    Grant,
    Offer,
    Process,
    RequestPrefill,
    Stopped,
    ToReceiver,
)
from kvtransfer.outbox import Outbox

STOP_REPLY_TIMEOUT_S = 10.0  # from a Cancel until the receiver closes its connections
MAX_QUARANTINE_S = 60.0
# Well below that, so that a sender whose transport hangs ends before its receivers would.
MAX_REPLACEMENT_S = 20.0


class Destination(Protocol):
    """The owner of the blocks that one transfer writes to, such as a waiting request."""

    def offered(self, offer: Offer) -> None:
        """The sender has started, from some tokens of its own cache."""

    def reserve(self) -> BlockMap | None:
        """Hold every block that is needed, and name the empty ones. None refuses the offer."""

    def on_received(self, done: Done) -> None:
        """The blocks now belong to the destination, filled but for those of missing models."""

    def fail(self, reason: str) -> None:
        """The KV will not come. What was reserved stays so until `release`."""

    def release(self) -> None:
        """Nothing can write to the reserved blocks any more."""


@dataclass
class _Transfer:
    """One incoming transfer."""

    id: str
    sender: Address
    destination: Destination
    writer: Process | None = None  # from the offer until it is known to have stopped
    agent: int | None = None  # which of our agents the grant names; None before the grant


@dataclass
class _Quarantine:
    """A cancelled transfer whose blocks stay reserved, as a write may still reach them."""

    transfer: _Transfer
    since_s: float | None = None  # the next tick sets it
    expects_reply: bool = True  # the sender may yet answer our Cancel with `Stopped`


class Receiver:
    """The state machine of a worker's incoming transfers. It acts only through its outbox."""

    def __init__(
        self,
        agent_metadata: bytes,
        is_alive_on_this_host: Callable[[Process], bool],
        outbox: Outbox,
    ) -> None:
        self._agent_metadata: bytes | None = (
            agent_metadata  # None while the agent is being replaced
        )
        self._agent = 0
        self._replacing_since_s: float | None = None
        self._is_alive_on_this_host = is_alive_on_this_host
        self._outbox = outbox
        self._wanted: dict[str, _Transfer] = {}
        self._quarantined: dict[str, _Quarantine] = {}
        self.bytes_received = 0

    @property
    def quarantined(self) -> int:
        return len(self._quarantined)

    def request(
        self, sender: Address, message: RequestPrefill | FetchPrefix, destination: Destination
    ) -> None:
        self._wanted[message.transfer] = _Transfer(message.transfer, sender, destination)
        self._outbox.send(sender, message)

    def cancel(self, transfer_id: str) -> None:
        transfer = self._wanted.pop(transfer_id)
        self._outbox.send(transfer.sender, Cancel(transfer_id))
        if transfer.agent is not None:
            self._quarantined[transfer_id] = _Quarantine(transfer)

    def on_message(self, message: ToReceiver) -> None:
        match message:
            case Offer() if transfer := self._wanted.get(message.transfer):
                transfer.writer = message.writer
                transfer.destination.offered(message)
                self._answer_offer(transfer)
            case Done():
                self._on_done(message)
            case Stopped():
                self._on_stopped(message)

    def on_sender_lost(self, sender: Address) -> None:
        for quarantine in self._quarantined.values():
            if quarantine.transfer.sender == sender:  # our Cancel or its answer may be lost
                self._outbox.send(sender, Cancel(quarantine.transfer.id))
        for transfer in [t for t in self._wanted.values() if t.sender == sender]:
            self._give_up(transfer, "the sender was lost")
        for quarantine in self._quarantined.values():
            if quarantine.transfer.sender == sender:
                quarantine.expects_reply = False

    def on_agent_replaced(self, agent_metadata: bytes) -> None:
        self._agent_metadata, self._replacing_since_s = agent_metadata, None
        self._agent += 1
        for transfer in [t for t in self._wanted.values() if t.writer]:
            self._answer_offer(transfer)

    def on_tick(self, now_s: float) -> None:
        """End each quarantine that can end, and fence off senders that have not replied."""
        if self._agent_metadata is None:
            if self._replacing_since_s is None:
                self._replacing_since_s = now_s
            elif now_s - self._replacing_since_s > MAX_REPLACEMENT_S:
                self._outbox.fatal = "the transport hangs"
        for quarantine in list(self._quarantined.values()):
            if quarantine.since_s is None:
                quarantine.since_s = now_s
            transfer, age_s = quarantine.transfer, now_s - quarantine.since_s
            if quarantine.expects_reply and age_s < STOP_REPLY_TIMEOUT_S:
                continue
            if transfer.writer is None or not self._is_alive_on_this_host(transfer.writer):
                if transfer.agent != self._agent:
                    self._release(transfer.id)
                    continue
                self.replace_agent()
            if age_s > MAX_QUARANTINE_S:
                self._outbox.fatal = (
                    f"{transfer.sender} may still write here, and cannot be stopped"
                )

    def _answer_offer(self, transfer: _Transfer) -> None:
        if self._agent_metadata is None:
            return
        blocks = transfer.destination.reserve()
        if blocks is None:
            self.cancel(transfer.id)
        else:
            transfer.agent = self._agent
            self._outbox.send(transfer.sender, Grant(transfer.id, blocks, self._agent_metadata))

    def _on_done(self, done: Done) -> None:
        self.bytes_received += done.bytes_written
        if transfer := self._wanted.pop(done.transfer, None):
            transfer.destination.on_received(done)
        elif done.transfer in self._quarantined:
            self._release(done.transfer)

    def _on_stopped(self, stopped: Stopped) -> None:
        if transfer := self._wanted.get(stopped.transfer):
            self._give_up(transfer, stopped.reason)
        if quarantine := self._quarantined.get(stopped.transfer):
            quarantine.expects_reply = False
            if stopped.writes == "ended":
                self._release(stopped.transfer)
            elif stopped.writes == "failed":
                quarantine.transfer.writer = None

    def _give_up(self, transfer: _Transfer, reason: str) -> None:
        self.cancel(transfer.id)
        transfer.destination.fail(reason)

    def _release(self, transfer_id: str) -> None:
        self._quarantined.pop(transfer_id).transfer.destination.release()

    def replace_agent(self) -> None:
        """Close every connection of this worker, outgoing ones too."""
        if self._agent_metadata is not None:
            self._agent_metadata = None
            self._outbox.replace_agent = True
            for transfer in [t for t in self._wanted.values() if t.agent is not None]:
                self._give_up(transfer, "the receiver closed its connections")
