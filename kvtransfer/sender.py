"""The sending side: pin each chunk as it is computed, write what was granted, then unpin."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from kvtransfer.clock import Clock
from kvtransfer.layout import BlockIds, BlockMap
from kvtransfer.messages import Address, Done, Grant, Offer, Process, Stopped, Writes
from kvtransfer.outbox import Outbox
from kvtransfer.pins import Pins
from kvtransfer.transport import Write, WriteEnded, WriteId

WRITE_TIMEOUT_S = 30.0


class LinkStats(NamedTuple):
    """The totals of all that has been written to one peer."""

    to: str
    path: str = ""
    bytes: int = 0
    seconds: float = 0.0

    @property
    def bytes_per_s(self) -> float:
        return self.bytes / self.seconds if self.seconds else 0.0


@dataclass
class _Transfer:
    """One outgoing transfer."""

    receiver: Address
    is_awaited: bool = True  # by a request
    grant: Grant | None = None
    unsent: BlockMap = field(default_factory=dict)  # granted, and not yet handed to the transport
    staged: list[BlockMap] = field(default_factory=list)  # waiting for the grant
    writes_started: int = 0
    writes_under_way: int = 0
    deadline_s: float | None = None  # for the next write to end; the next tick sets it
    bytes_written: int = 0
    all_staged_s: float | None = None
    optional: Collection[str] = ()
    stop_reason: str | None = None
    may_still_arrive: bool = False
    # Each with the time when it was made. They are sent once this transfer has ended.
    later_offers: list[tuple[Offer, float]] = field(default_factory=list)
    was_held: bool = False  # its own offer was among another's `later_offers`

    @property
    def holds_offers(self) -> bool:
        """Whether it is about to end. One that was held holds none, so no chain of them forms."""
        return self.all_staged_s is not None and self.stop_reason is None and not self.was_held


def _no_clock() -> float:
    """The clock of a sender whose durations nobody reads."""
    return 0.0


class Sender:
    """The state machine of a worker's outgoing transfers. It acts only through its outbox."""

    def __init__(
        self, process: Process, pins: Pins, outbox: Outbox, clock: Clock = _no_clock
    ) -> None:
        self._clock = clock
        self._process = process
        self._pins = pins
        self._outbox = outbox
        self._transfers: dict[str, _Transfer] = {}
        self.links: dict[Address, LinkStats] = {}
        self.bytes_sent = self.transfers_done = self.transfers_stopped = 0

    @property
    def open_transfers(self) -> int:
        return len(self._transfers)

    @property
    def has_pins(self) -> bool:
        return len(self._pins) > 0

    def open(self, transfer_id: str, receiver: Address, is_awaited: bool = True) -> None:
        self._transfers[transfer_id] = _Transfer(receiver, is_awaited)

    def is_open(self, transfer_id: str) -> bool:
        return transfer_id in self._transfers

    def transfers_to(self, receiver: Address) -> list[str]:
        return [id for id, transfer in self._transfers.items() if transfer.receiver == receiver]

    def offer(self, transfer_id: str, cached_tokens: int) -> None:
        """Send the `Offer`, or after a cache hit, hold it behind a transfer that is about to end.

        The receiver may then have that prefix too, so a burst of requests does not each move it.
        But a request never waits for a transfer that no request waits for.
        """
        offer = Offer(transfer_id, self._process, cached_tokens)
        own = self._transfers[transfer_id]
        for other in reversed(self._transfers.values()) if cached_tokens else ():
            is_alike = (other.receiver, other.is_awaited) == (own.receiver, own.is_awaited)
            if is_alike and other.holds_offers:
                other.later_offers.append((offer, self._clock()))
                own.was_held = True
                return
        self._outbox.send(own.receiver, offer)

    def stage(self, transfer_id: str, blocks: BlockMap) -> None:
        """Take blocks that are final. They are pinned on return, so their holder may let go."""
        self._pins.pin(transfer_id, {pool: list(ids.values()) for pool, ids in blocks.items()})
        self._transfers[transfer_id].staged.append(blocks)
        self._advance(transfer_id)

    def finish(self, transfer_id: str, optional: Collection[str] = ()) -> None:
        """Note that every block is staged. The receiver can do without `optional` models."""
        transfer = self._transfers[transfer_id]
        transfer.all_staged_s, transfer.optional = self._clock(), optional
        self._advance(transfer_id)

    def stop(self, transfer_id: str, reason: str) -> None:
        """Start no further write. The receiver is told once those under way have ended."""
        if transfer := self._transfers.get(transfer_id):
            transfer.stop_reason = transfer.stop_reason or reason
            self._advance(transfer_id)

    def on_cancel(self, receiver: Address, transfer_id: str) -> None:
        if transfer_id not in self._transfers:
            # Our final message may have been lost, and we no longer know what it was.
            self._outbox.send(receiver, Stopped(transfer_id, "it has ended", "failed"))
        self.stop(transfer_id, "cancelled")

    def on_tick(self, now_s: float) -> list[str]:
        """Stop and return the transfers whose writes hang.

        Their pins can go: whatever those writes read from now on, no `Done` will vouch for it.
        """
        stopped = []
        for transfer_id, transfer in self._transfers.items():
            if not transfer.writes_under_way:
                continue
            if transfer.deadline_s is None:
                transfer.deadline_s = now_s + WRITE_TIMEOUT_S
            elif now_s > transfer.deadline_s:
                transfer.stop_reason, transfer.deadline_s = "a write hangs", float("inf")
                self._pins.release(transfer_id)
                stuck = Stopped(transfer_id, transfer.stop_reason, "stuck")
                self._outbox.send(transfer.receiver, stuck)
                self._send_later_offers(transfer)
                stopped.append(transfer_id)
        return stopped

    def on_grant(self, grant: Grant) -> None:
        transfer = self._transfers.get(grant.transfer)
        if transfer and transfer.grant is None:
            transfer.grant = grant
            transfer.unsent = {pool: dict(ids) for pool, ids in grant.blocks.items()}
            self._advance(grant.transfer)

    def on_write_ended(self, ended: WriteEnded) -> None:
        transfer = self._transfers[ended.id.transfer]
        transfer.writes_under_way -= 1
        transfer.bytes_written += ended.bytes_written
        self.bytes_sent += ended.bytes_written
        transfer.deadline_s = None
        transfer.may_still_arrive |= ended.may_still_arrive
        if ended.error is not None:
            transfer.stop_reason = f"a write failed: {ended.error}"
        elif transfer.stop_reason is None:  # or a lost peer could be listed again
            link = self.links.get(transfer.receiver, LinkStats(transfer.receiver.name))
            self.links[transfer.receiver] = LinkStats(
                link.to, ended.path, link.bytes + ended.bytes_written, link.seconds + ended.seconds
            )
        self._advance(ended.id.transfer)

    def _advance(self, transfer_id: str) -> None:
        """Write what is staged and granted, and close the transfer if it has ended."""
        transfer = self._transfers[transfer_id]
        if transfer.grant is None and transfer.stop_reason is None:
            return
        if transfer.stop_reason is None:
            for blocks in transfer.staged:
                self._write(transfer, blocks)
        transfer.staged.clear()
        if transfer.writes_under_way:
            return
        if final_message := _final_message(transfer_id, transfer, self._clock()):
            if isinstance(final_message, Done):
                self.transfers_done += 1
            else:
                self.transfers_stopped += 1
            self._pins.release(transfer_id)
            self._outbox.send(transfer.receiver, final_message)
            del self._transfers[transfer_id]
            self._send_later_offers(transfer)

    def _send_later_offers(self, transfer: _Transfer) -> None:
        for offer, made_s in transfer.later_offers:
            if offer.transfer in self._transfers:
                self._outbox.send(transfer.receiver, replace(offer, held_s=self._clock() - made_s))
        transfer.later_offers.clear()

    def _write(self, transfer: _Transfer, blocks: BlockMap) -> None:
        assert transfer.grant is not None
        sources: BlockIds = {}
        destinations: BlockIds = {}
        for pool, ids in blocks.items():
            unsent = transfer.unsent.get(pool, {})
            if positions := [position for position in ids if position in unsent]:
                sources[pool] = [ids[position] for position in positions]
                destinations[pool] = [unsent.pop(position) for position in positions]
        if sources:
            write_id = WriteId(transfer.grant.transfer, transfer.writes_started)
            transfer.writes_started += 1
            transfer.writes_under_way += 1
            write = Write(
                write_id, transfer.receiver, transfer.grant.agent_metadata, sources, destinations
            )
            self._outbox.writes.append(write)


def _final_message(transfer_id: str, transfer: _Transfer, now_s: float) -> Done | Stopped | None:
    """Return the message that ends a transfer with no write under way, if it has ended."""
    if transfer.stop_reason is not None:
        writes: Writes = "failed" if transfer.may_still_arrive else "ended"
        return Stopped(transfer_id, transfer.stop_reason, writes)
    if transfer.all_staged_s is None:
        return None
    missing = frozenset(pool.model for pool, blocks in transfer.unsent.items() if blocks)
    if missing.difference(transfer.optional):
        return Stopped(transfer_id, "the receiver wants blocks that the sender does not have")
    return Done(transfer_id, transfer.bytes_written, missing, now_s - transfer.all_staged_s)
