"""The transfer protocol.

    receiver                 sender
 RequestPrefill ───▶
                ◀───  Offer      about to start; the receiver now reserves its blocks
       Grant    ───▶
                ◀═══  writes     one for each chunk
                ◀───  Done       every write has completed

The receiver may `Cancel` at any point, and the sender may end with `Stopped` in place of `Done`.
A `FetchPrefix` in place of the `RequestPrefill` wants only what the sender has cached.
"""

from typing import Literal

from msgspec import Struct

from kvtransfer.layout import BlockMap, Layout
from kvtransfer.prompt import Prompt
from kvtransfer.tenant import DEFAULT_TENANT, Tenant


class Address(Struct, frozen=True, array_like=True):
    """Identifies one incarnation of a worker or an ingress, and says how to reach it."""

    name: str
    endpoint: str
    key: bytes

    def __repr__(self) -> str:
        return self.name  # the key admits its holder, so it stays out of logs


class Process(Struct, frozen=True, array_like=True):
    """The operating-system processes of a sender, so that a receiver can tell if it is dead."""

    host: str  # equal for processes that can reach each other's memory
    pid: int
    followers: tuple[int, ...] = ()  # the pids of its other ranks, which also write


class Message(Struct, tag=True, array_like=True):
    """The base class of everything that one process sends to another."""


class PeerPrefix(Struct, frozen=True, array_like=True):
    """A prefix of a prompt that another worker, its holder, is believed to have cached."""

    holder: Address
    tokens: int


class RequestPrefill(Message):
    """Asks the sender to prefill a prompt, and send the KV of all but its last token."""

    transfer: str
    layout: Layout
    prompt: Prompt
    peer_prefix: PeerPrefix | None = None
    seen_tokens: int = 0  # the length of the prefix that an earlier request had too
    with_draft: bool = False  # the draft's KV too, if the sender has room for it
    priority: int = 0
    lost_a_worker: bool = False  # its request has lost a worker, and may have killed it
    tenant: Tenant = DEFAULT_TENANT


# Only the first has a request waiting for it. A stream is about to follow a migration.
FetchPurpose = Literal["request", "migration", "warming"]


class FetchPrefix(Message):
    """Asks the sender for its longest cached prefix of the target's blocks with these hashes."""

    transfer: str
    layout: Layout
    hashes: list[bytes]
    purpose: FetchPurpose = "request"


class Offer(Message):
    """Tells the receiver that the sender is about to start, so that it reserves its blocks."""

    transfer: str
    writer: Process
    cached_tokens: int
    held_s: float = 0.0  # how long ago it started, if the offer waited for another's `Done`


class Grant(Message):
    """Answers an `Offer` with the reserved blocks that the sender may write to."""

    transfer: str
    blocks: BlockMap
    agent_metadata: bytes  # how to reach the receiver's pools; only the transport reads it


class Cancel(Message):
    """Tells the sender that the receiver no longer wants the transfer."""

    transfer: str


class Done(Message):
    """Tells the receiver that every write has completed, so that it can trust the blocks."""

    transfer: str
    bytes_written: int
    missing: frozenset[str] = frozenset()  # optional models whose blocks were not all written
    trailing_s: float = 0.0  # the time since the sender staged the last block


# "failed": none is under way, but bytes may still arrive. "stuck": some are still under way.
Writes = Literal["ended", "failed", "stuck"]


class Stopped(Message):
    """Tells the receiver that the transfer will not complete, and what became of its writes."""

    transfer: str
    reason: str
    writes: Writes = "ended"


ToSender = RequestPrefill | FetchPrefix | Grant | Cancel
ToReceiver = Offer | Done | Stopped
