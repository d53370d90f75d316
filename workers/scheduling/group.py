"""What the scheduler schedules. A way of decoding is a subclass of `Group`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from workers.cache.geometry import Footprint
from workers.cache.hashing import extend_hashes
from workers.cache.table import BlockTable
from workers.request import Sample
from workers.scheduling.step import Draw


class PendingToken(NamedTuple):
    position: int
    draw: int  # its index among the draws of its step


@dataclass(slots=True, eq=False)
class Sequence:
    """Tokens known, and in each model's cache a table of the tokens computed."""

    tokens: list[int]
    prompt_tokens: int
    salt: str
    choice: int = 0
    hashes: list[bytes] = field(default_factory=list)
    tables: dict[str, BlockTable] = field(default_factory=dict)
    latest_draw: PendingToken | None = None
    chunks_in_flight: int = 0
    finished: bool = False

    @property
    def length(self) -> int:
        """Tokens known, and the one that a step in flight is sampling."""
        known = len(self.tokens)
        return known + (self.latest_draw is not None and self.latest_draw.position == known)

    def current_hashes(self, block_size: int) -> list[bytes]:
        if len(self.tokens) // block_size > len(self.hashes):
            extend_hashes(self.hashes, self.tokens, self.salt, block_size)
        return self.hashes

    def release(self) -> None:
        for table in self.tables.values():
            table.release()
        self.tables = {}


class KVSource(Protocol):
    """Gets a group's first KV from somewhere other than this worker's forward pass."""

    only_warms: bool  # it fills the cache, and the group still has to wait for its turn

    def reach(self, group: "Group") -> int:
        """How many of the group's tokens it expects to supply."""

    def fetch(self, group: "Group") -> bool:
        """Take the group, to give it back by `Scheduler.start` or `add`.

        False is "not yet", or else it has cleared `group.source`, having nothing to give.
        """

    def abandon(self, group: "Group") -> None:
        """The group has ended. It may or may not have been taken."""


class Group(ABC):
    """Sequences that are admitted and preempted together. While it waits, it has exactly one."""

    def __init__(self, arrival: int, lead: Sequence) -> None:
        self.arrival = arrival  # earlier groups are admitted first and preempted last
        self.sequences = [lead]
        self.source: KVSource | None = None
        self.cached_tokens = len(lead.tokens) - 1
        self.seen_tokens = 0
        self.head_start = 0  # while it waits: the tokens that it should not have to compute

    @property
    def lead(self) -> Sequence:
        return self.sequences[0]

    @property
    def finished(self) -> bool:
        return all(sequence.finished for sequence in self.sequences)

    def note_hit(self, tokens: int) -> None:
        """The least counts, since a second try may hit what the first one computed."""
        self.cached_tokens = min(self.cached_tokens, tokens)

    def finish(self) -> None:
        for sequence in self.sequences:
            sequence.finished = True

    @abstractmethod
    def footprint(self) -> Footprint:
        """The room that it needs to catch up with the tokens now known."""

    @abstractmethod
    def goal(self, sequence: Sequence) -> int:
        """How many tokens to compute. A chunk that reaches `sequence.length` ends in a draw."""

    @abstractmethod
    def on_start(self) -> None:
        """The lead has its tables, and runs from now on."""

    @abstractmethod
    def on_progress(self, sequence: Sequence) -> None:
        """More has been computed. The windows have not yet moved on."""

    @abstractmethod
    def on_preempt(self) -> None:
        """Its blocks are gone. Leave one sequence to start again from, or finish."""

    def draw(self, sequence: Sequence) -> Draw:
        raise NotImplementedError("this group's goal stops short of sampling")

    def accept(self, sequence: Sequence, samples: list[Sample]) -> None:
        raise NotImplementedError("this group's goal stops short of sampling")
