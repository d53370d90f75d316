"""What the scheduler schedules. A way of decoding is a subclass of `SequenceGroup`."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

from kvtransfer.blocks import Footprint
from workers.core.scheduler.draft_scheduler import DraftScheduler
from workers.core.scheduler.plan import Plan
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.step import Chunk, LogitsRequest, Result
from workers.core.scheduler.streams import Stream
from workers.protocol.capacity import DRAFT, TARGET
from workers.protocol.latency import attention_pairs


class QueuePosition(NamedTuple):
    priority: int
    number: int


class Backlog(NamedTuple):
    tokens: int
    pairs: int  # of attention


class KVSource(Protocol):
    """Gets a group's first KV from somewhere other than this worker's forward pass."""

    only_prefetches: bool  # it fills the cache, and the group still has to wait for its turn

    def reach(self, group: "SequenceGroup") -> int:
        """How many of the group's tokens it expects to supply."""

    def fetch(self, group: "SequenceGroup") -> bool:
        """Take the group, to give it back by `Scheduler.start` or `add`.

        False is "not yet", or else it has cleared `group.source`, having nothing to give.
        """

    def abandon(self, group: "SequenceGroup") -> None:
        """The group has ended. It may or may not have been taken."""


class SequenceGroup(ABC):
    """Sequences that are admitted and preempted together. While it waits, it has exactly one."""

    draft_scheduler = DraftScheduler()

    def __init__(self, queue_position: QueuePosition, lead: Sequence) -> None:
        self.queue_position = queue_position  # earlier groups are admitted first and preempted last
        self.sequences = [lead]
        # If any, one for each unfinished sequence. They then stand in for `plan`, with no backlog.
        self.streams: list[Stream] = []
        self.source: KVSource | None = None
        self.cached_tokens = len(lead.tokens) - 1
        self.seen_tokens = 0
        self.expected_work = Backlog(0, 0)  # while it waits: what it should have to compute here
        self.began_s: float | None = None  # when its prompt did, here or on `prefilled_on`
        self.prefilled_on: str | None = None
        self.transfer_s = 0.0

    @property
    def lead(self) -> Sequence:
        return self.sequences[0]

    @property
    def finished(self) -> bool:
        return all(sequence.finished for sequence in self.sequences)

    @property
    def reusable_tokens(self) -> int:
        """The most that may come from a cache. The last token must run, for its logits."""
        return len(self.lead.tokens) - 1

    def note_hit(self, tokens: int) -> None:
        """The least counts, since a second try may hit what the first one computed."""
        self.cached_tokens = min(self.cached_tokens, tokens)

    def finish(self) -> None:
        for sequence in self.sequences:
            sequence.finished = True

    def backlog(self, model: str = TARGET) -> int:
        """While it runs: the tokens to compute, if it has more than a stream's next one."""
        lead = self.lead
        return max(0, len(lead.tokens) - 1 - lead.tables[model].computed)

    def work_from(self, computed: int) -> Backlog:
        end = max(computed, len(self.lead.tokens) - 1)
        return Backlog(end - computed, attention_pairs(computed, end))

    def plan(self, plan: Plan) -> bool:
        """Add as much as the budgets allow. False if it needs blocks, or the steps in flight."""
        for sequence in self.sequences:
            if sequence.finished:
                continue
            table, chunk = sequence.tables[TARGET], None
            start, end = table.scheduled, plan.claim(table, self.goal(sequence))
            if end > start:
                chunk = plan.add(self, sequence, table, end, sequence.tokens[start:end])
                if chunk is None:
                    return False
                if end == sequence.length:
                    chunk.reading = self.reading(sequence)
            if not self.draft_scheduler.plan(plan, self, sequence, chunk):
                return False
        return True

    def apply(self, sequence: Sequence, chunks: dict[str, Chunk], result: Result | None) -> None:
        if TARGET in chunks:
            self.take(sequence, chunks[TARGET], result)
        if DRAFT in chunks:
            self.draft_scheduler.apply(sequence, chunks[DRAFT])
        self.on_progress(sequence)
        for table in sequence.tables.values():
            table.slide()

    def goal(self, sequence: Sequence) -> int:
        """How many tokens to compute. A chunk that reaches `sequence.length` has a reading."""
        return min(sequence.length, sequence.most_computed)

    def reading(self, sequence: Sequence) -> LogitsRequest | None:
        return None

    def take(self, sequence: Sequence, chunk: Chunk, result: Result | None) -> None:
        """The target's chunk has run. Use its result, and commit as much of it as is kept."""
        sequence.commit(chunk.end)

    def on_start(self) -> None:
        """The lead has its tables, and runs from now on."""
        self.on_progress(self.lead)

    def on_progress(self, sequence: Sequence) -> None:  # noqa: B027
        """More has been computed, or a table has gone. The windows have not yet moved on."""

    @abstractmethod
    def footprint(self) -> Footprint:
        """The room that it needs to catch up with the tokens now known."""

    @abstractmethod
    def on_preempt(self) -> None:
        """Its blocks are gone. Leave one sequence to start again from, or finish."""
