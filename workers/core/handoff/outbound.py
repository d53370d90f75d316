"""Prefilling for another worker."""

from kvtransfer.messages import Address, Ask, Borrow, Cancel, Grant, ToSender
from kvtransfer.sender import Sender
from kvtransfer.transport import WriteEnded
from workers.core.crash_isolation import Probation
from workers.core.handoff.prefetch import Warmer
from workers.core.handoff.prefix_server import Lender
from workers.core.scheduler.draft_scheduler import Drafter
from workers.core.scheduler.group import Group, Turn
from workers.core.scheduler.sequence import Sequence
from workers.protocol.capacity import DRAFT
from workers.protocol.geometry import Footprint, blocks_for

_ON_TRIAL = "the sender has another suspect on trial"


class Outbound:
    def __init__(
        self, warmer: Warmer, sender: Sender, lender: Lender, drafter: Drafter, probation: Probation
    ) -> None:
        self.drafter = drafter
        self.sender = sender
        self.prefills: dict[str, RemotePrefill] = {}
        self.draining = False
        self._warmer = warmer
        self._scheduler = warmer.inbound.scheduler
        self._lender = lender
        self._probation = probation

    def on_message(self, receiver: Address, message: ToSender) -> None:
        match message:
            case Ask() | Borrow():
                self._on_ask(receiver, message)
            case Grant():
                self.sender.on_grant(message)
            case Cancel():
                self.sender.on_cancel(receiver, message.transfer)
                self._end_prefill(message.transfer)

    def on_tick(self, now_s: float) -> bool:
        """Whether a write has just been found to hang."""
        hanging = self.sender.on_tick(now_s)
        for transfer in hanging:
            self._end_prefill(transfer)
        return bool(hanging)

    def on_write_ended(self, ended: WriteEnded) -> None:
        self.sender.on_write_ended(ended)
        if ended.error is not None:
            self._end_prefill(ended.id.transfer)

    def on_receiver_lost(self, receiver: Address) -> None:
        for transfer in self.sender.transfers_to(receiver):
            self.stop(transfer, "the receiver was lost")
        self.sender.links.pop(receiver, None)

    def stop_suspects(self) -> None:
        for transfer in [t for t, prefill in self.prefills.items() if prefill.is_suspect]:
            self.stop(transfer, _ON_TRIAL)

    def stop(self, transfer: str, reason: str) -> None:
        self.sender.stop(transfer, reason)
        self._end_prefill(transfer)

    def _end_prefill(self, transfer: str) -> None:
        if prefill := self.prefills.pop(transfer, None):
            prefill.finish()
            self._scheduler.reap(prefill)

    def _on_ask(self, receiver: Address, ask: Ask | Borrow) -> None:
        self.sender.open(ask.transfer, receiver)
        if self.draining:
            self.stop(ask.transfer, "the sender is draining")
        elif mismatch := self._warmer.inbound.layout.mismatch(ask.layout):
            self.stop(ask.transfer, f"the workers do not match: {mismatch}")
        elif isinstance(ask, Borrow):
            self._lender.lend(ask)
        elif ask.is_suspect and self._probation.has_trial:
            self.stop(ask.transfer, _ON_TRIAL)
        else:
            self._prefill(ask)

    def _prefill(self, ask: Ask) -> None:
        prefill = RemotePrefill(self._scheduler.next_arrival(ask.priority), ask, self)
        if self._scheduler.capacity.fits(prefill.footprint()):
            self.prefills[ask.transfer] = prefill
            prefill.source = self._warmer.source_for(prefill, ask.loan)
            self._scheduler.add(prefill)
        else:
            self.stop(ask.transfer, "the prompt does not fit the sender's KV cache")


class RemotePrefill(Group):
    """Computes all but the last token, and hands each block to the sender once it is final."""

    def __init__(self, arrival: Turn, ask: Ask, outbound: Outbound) -> None:
        self._tokens = len(ask.tokens) - 1
        super().__init__(arrival, Sequence(ask.tokens, len(ask.tokens), ask.salt, self._tokens))
        if ask.with_draft:
            self.drafter = outbound.drafter
        self.seen_tokens = ask.seen_tokens
        self.is_suspect = ask.is_suspect
        self._transfer = ask.transfer
        self._outbound = outbound
        self._staged_blocks: dict[str, int] = {}

    def footprint(self) -> Footprint:
        return Footprint(self._tokens)

    def on_start(self) -> None:
        # The first chunk does not wait for the answer, which hides the round trip.
        self._outbound.sender.offer(self._transfer, self.cached_tokens)
        self.on_progress(self.lead)

    def on_progress(self, sequence: Sequence) -> None:
        sender = self._outbound.sender
        for model, table in sequence.tables.items():
            start, end = self._staged_blocks.get(model, 0), table.computed // table.block_size
            if table.computed == self._tokens:
                end = blocks_for(self._tokens, table.block_size)
            if end > start:
                sender.stage(self._transfer, table.placement(start, end, self._tokens))
                self._staged_blocks[model] = end
        if all(table.computed == self._tokens for table in sequence.tables.values()):
            sender.finish(self._transfer, optional=[DRAFT])
            del self._outbound.prefills[self._transfer]
            self.finish()

    def on_preempt(self) -> None:
        # Waiting for blocks here would leave the receiver holding its own all the while.
        self._outbound.stop(self._transfer, "the sender ran out of blocks")
