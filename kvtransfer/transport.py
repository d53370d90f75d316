"""What the protocol asks of the outside world, and what it hears back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kvtransfer.layout import BlockIds, Slices
from kvtransfer.messages import Address, Message

# Read only for durations that are reported. No decision depends on it.
Clock = Callable[[], float]


class WriteId(NamedTuple):
    transfer: str
    chunk: int
    part: int = 0


@dataclass(frozen=True)
class Write:
    """Copy each source block to the destination block at the same index."""

    id: WriteId
    receiver: Address
    memory: bytes
    sources: BlockIds
    destinations: BlockIds
    slices: Slices = field(
        default_factory=dict
    )  # for the pools of whose blocks only some is wanted
    rank: int = 0  # of the receiver's


@dataclass(frozen=True)
class WriteEnded:
    id: WriteId
    bytes_written: int
    error: str | None = None
    may_still_arrive: bool = False  # it failed after bytes had left
    seconds: float = field(default=0.0, compare=False)  # from its start, if it succeeded
    path: str = field(default="", compare=False)  # what carried it, such as "tcp"


@dataclass(frozen=True)
class AgentReplaced:
    """Every earlier connection to us is closed."""

    memory: bytes


@dataclass(frozen=True)
class TransportFailed:
    reason: str


TransportEvent = WriteEnded | AgentReplaced | TransportFailed


class Transport(Protocol):
    @property
    def memory(self) -> bytes:
        """What a peer's transport needs in order to write to our pools."""

    def write(self, write: Write) -> None:
        """Return at once, and later report exactly one `WriteEnded`."""

    def forget(self, peer: Address) -> None:
        """Drop the connection to a peer that is gone."""

    def replace_agent(self) -> None:
        """Return at once, and later report `AgentReplaced`. Our writes under way may fail."""

    def close(self) -> None: ...


@dataclass
class Outbox:
    """Decisions that wait for the shell to carry them out."""

    messages: list[tuple[Address, Message]] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    replace_agent: bool = False
    fatal: str | None = None  # why this process must end

    def send(self, to: Address, message: Message) -> None:
        self.messages.append((to, message))

    def take(self) -> "Outbox":
        taken = Outbox(self.messages, self.writes, self.replace_agent, self.fatal)
        self.messages, self.writes, self.replace_agent = [], [], False
        return taken
