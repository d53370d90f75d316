"""The interface between the transfer protocol and whatever moves the bytes."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kvtransfer.layout import BlockIds, Slices
from kvtransfer.messages import Address


class WriteId(NamedTuple):
    """Identifies one write. A write has several parts if either worker has several ranks."""

    transfer: str
    chunk: int
    part: int = 0


@dataclass(frozen=True)
class Write:
    """A copy of each source block to the receiver's destination block at the same index."""

    id: WriteId
    receiver: Address
    agent_metadata: bytes
    sources: BlockIds
    destinations: BlockIds
    # The bytes to copy of each block. A pool that is missing here has its blocks copied whole.
    slices: Slices = field(default_factory=dict)
    rank: int = 0  # the receiving rank


@dataclass(frozen=True)
class WriteEnded:
    """The event that a write has succeeded or failed."""

    id: WriteId
    bytes_written: int
    error: str | None = None
    may_still_arrive: bool = False  # it failed after bytes had left
    seconds: float = field(default=0.0, compare=False)  # from its start, if it succeeded
    path: str = field(default="", compare=False)  # what carried it, such as "tcp"


@dataclass(frozen=True)
class AgentReplaced:
    """The event that a new NIXL agent is up, and every earlier connection to us is closed."""

    agent_metadata: bytes


@dataclass(frozen=True)
class TransportFailed:
    """The event that the transport has stopped for good."""

    reason: str


TransportEvent = WriteEnded | AgentReplaced | TransportFailed


class Transport(Protocol):
    """Writes blocks of this worker's pools into a peer's, and reports events as it goes."""

    @property
    def agent_metadata(self) -> bytes:
        """What a peer's transport needs in order to write to our pools."""

    def write(self, write: Write) -> None:
        """Return at once, and later report exactly one `WriteEnded`."""

    def forget(self, peer: Address) -> None:
        """Drop the connection to a peer that is gone."""

    def replace_agent(self) -> None:
        """Return at once, and later report `AgentReplaced`. Our writes under way may fail."""

    def close(self) -> None:
        """Stop the transport, and close its connections."""
