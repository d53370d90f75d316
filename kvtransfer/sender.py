"""The sending side: pin each chunk as it is computed, write what was granted, then unpin."""

from dataclasses import dataclass, field

from kvtransfer.layout import BlockIds, Placement
from kvtransfer.messages import Address, Done, Grant, Offer, Process, Stopped
from kvtransfer.pins import Pins
from kvtransfer.transport import Outbox, Write, WriteEnded, WriteId

WRITE_TIMEOUT_S = 30.0


@dataclass
class _Transfer:
    receiver: Address
    grant: Grant | None = None
    unsent: Placement = field(default_factory=dict)  # granted, and not yet handed to the transport
    staged: dict[WriteId, Placement] = field(default_factory=dict)  # pinned before the grant came
    writing: list[WriteId] = field(default_factory=list)
    deadline_s: float | None = None  # for the next write to end; the next tick sets it
    chunks: int = 0
    bytes_written: int = 0
    cached_tokens: int | None = None  # known once every block has been staged
    stop_reason: str | None = None
    may_yet_land: bool = False


class Sender:
    def __init__(self, process: Process, pins: Pins, outbox: Outbox) -> None:
        self._process = process
        self._pins = pins
        self._outbox = outbox
        self._transfers: dict[str, _Transfer] = {}
        self.bytes_sent = 0

    @property
    def has_pins(self) -> bool:
        return len(self._pins) > 0

    def open(self, transfer_id: str, receiver: Address) -> None:
        self._transfers[transfer_id] = _Transfer(receiver)

    def transfers_to(self, receiver: Address) -> list[str]:
        return [id for id, transfer in self._transfers.items() if transfer.receiver == receiver]

    def offer(self, transfer_id: str) -> None:
        self._outbox.send(self._transfers[transfer_id].receiver, Offer(transfer_id, self._process))

    def stage(self, transfer_id: str, blocks: Placement) -> None:
        """Take blocks that are final. They are pinned on return, so their holder may let go."""
        transfer = self._transfers[transfer_id]
        write_id = WriteId(transfer_id, transfer.chunks)
        transfer.chunks += 1
        self._pins.pin(write_id, {pool: list(ids.values()) for pool, ids in blocks.items()})
        transfer.staged[write_id] = blocks
        self._advance(transfer_id)

    def finish(self, transfer_id: str, cached_tokens: int) -> None:
        self._transfers[transfer_id].cached_tokens = cached_tokens
        self._advance(transfer_id)

    def stop(self, transfer_id: str, reason: str) -> None:
        """Start no further write. The receiver is told once those under way have ended."""
        if transfer := self._transfers.get(transfer_id):
            transfer.stop_reason = transfer.stop_reason or reason
            self._advance(transfer_id)

    def on_cancel(self, receiver: Address, transfer_id: str) -> None:
        if transfer_id not in self._transfers:
            # Our last word may have been lost, and we no longer know what it was.
            self._outbox.send(receiver, Stopped(transfer_id, "it has ended", "failed"))
        self.stop(transfer_id, "cancelled")

    def on_tick(self, now_s: float) -> list[str]:
        """Stop and return the transfers whose writes hang.

        Their pins can go: whatever those writes read from now on, no `Done` will vouch for it.
        """
        stopped = []
        for transfer_id, transfer in self._transfers.items():
            if not transfer.writing:
                continue
            if transfer.deadline_s is None:
                transfer.deadline_s = now_s + WRITE_TIMEOUT_S
            elif now_s > transfer.deadline_s:
                transfer.stop_reason, transfer.deadline_s = "a write hangs", float("inf")
                for write_id in transfer.writing:
                    self._pins.release(write_id)
                stuck = Stopped(transfer_id, transfer.stop_reason, "stuck")
                self._outbox.send(transfer.receiver, stuck)
                stopped.append(transfer_id)
        return stopped

    def on_grant(self, grant: Grant) -> None:
        transfer = self._transfers.get(grant.transfer)
        if transfer and transfer.grant is None:
            transfer.grant = grant
            transfer.unsent = {pool: dict(ids) for pool, ids in grant.blocks.items()}
            self._advance(grant.transfer)

    def on_write_ended(self, ended: WriteEnded) -> None:
        self._pins.release(ended.id)
        transfer = self._transfers[ended.id.transfer]
        transfer.writing.remove(ended.id)
        transfer.bytes_written += ended.bytes_written
        self.bytes_sent += ended.bytes_written
        transfer.deadline_s = None
        transfer.may_yet_land |= ended.may_yet_land
        if ended.error is not None:
            transfer.stop_reason = f"a write failed: {ended.error}"
        self._advance(ended.id.transfer)

    def _advance(self, transfer_id: str) -> None:
        transfer = self._transfers[transfer_id]
        if transfer.grant is None and transfer.stop_reason is None:
            return
        for write_id, blocks in transfer.staged.items():
            if transfer.stop_reason is not None or not self._write(transfer, write_id, blocks):
                self._pins.release(write_id)
        transfer.staged.clear()
        if not transfer.writing and (last_word := _last_word(transfer_id, transfer)):
            self._outbox.send(transfer.receiver, last_word)
            del self._transfers[transfer_id]

    def _write(self, transfer: _Transfer, write_id: WriteId, blocks: Placement) -> bool:
        assert transfer.grant is not None
        sources: BlockIds = {}
        destinations: BlockIds = {}
        for pool, ids in blocks.items():
            unsent = transfer.unsent.get(pool, {})
            if positions := [position for position in ids if position in unsent]:
                sources[pool] = [ids[position] for position in positions]
                destinations[pool] = [unsent.pop(position) for position in positions]
        if sources:
            transfer.writing.append(write_id)
            write = Write(write_id, transfer.receiver, transfer.grant.memory, sources, destinations)
            self._outbox.writes.append(write)
        return bool(sources)


def _last_word(transfer_id: str, transfer: _Transfer) -> Done | Stopped | None:
    if transfer.stop_reason is not None:
        return Stopped(
            transfer_id, transfer.stop_reason, "failed" if transfer.may_yet_land else "ended"
        )
    if transfer.cached_tokens is None:
        return None
    if any(transfer.unsent.values()):
        return Stopped(transfer_id, "the receiver wants blocks that the sender does not have")
    return Done(transfer_id, transfer.cached_tokens, transfer.bytes_written)
