"""What the scheduler admits and preempts. Each decoding mode is a subclass of `SequenceGroup`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from kvtransfer.blocks import Footprint
from kvtransfer.tenant import DEFAULT_TENANT, Tenant
from workers.core.arrays import Ints, ints
from workers.core.scheduler.beam_choice import BeamCandidate, BeamChoice
from workers.core.scheduler.plan import Plan
from workers.core.scheduler.sequence import Sequence
from workers.protocol.latency import attention_pairs
from workers.protocol.requests import Sample


class QueuePosition(NamedTuple):
    """Orders one tenant's groups. Earlier ones are admitted first and preempted last."""

    priority: int
    arrival: int  # those of resumed streams are negative
    tenant: Tenant = DEFAULT_TENANT


class Backlog(NamedTuple):
    """Prompt work that a worker has yet to do, which the router weighs."""

    tokens: int
    pairs: int  # query-key pairs of attention


class KVSource(Protocol):
    """Gets a group's first KV from somewhere other than this worker's forward pass."""

    only_prefetches: bool  # it fills the cache, and the group still has to wait for its turn

    def expected_tokens(self, group: "SequenceGroup") -> int:
        """How many of the group's tokens it expects to supply."""

    def is_waiting(self, group: "SequenceGroup") -> bool:
        """Whether `fetch` is known to say "not yet", which spares the group's look-ups."""

    def fetch(self, group: "SequenceGroup") -> bool:
        """Take the group, to give it back by `Scheduler.start` or `add`.

        False means "not yet", or else it has cleared `group.source`, having nothing to give.
        """

    def abandon(self, group: "SequenceGroup") -> None:
        """Stop any work for a group that has ended, whether or not it was taken."""


class SequenceGroup(ABC):
    """Sequences that are admitted and preempted together. While it waits, it has exactly one.

    A step works on the slot table, and calls a group only for the events below.
    """

    uses_drafts = False
    answer_tokens = 0  # the most that each of its sequences samples on this worker

    def __init__(self, queue_position: QueuePosition, lead: Sequence) -> None:
        self.queue_position = queue_position
        self.tenant = queue_position.tenant
        self.charged_tokens = 0  # to its tenant, for the prompt
        self.sequences = [lead]
        self.adapter = lead.prompt.adapter
        self.source: KVSource | None = None
        self.cached_tokens = len(lead.tokens) - 1
        self.seen_tokens = 0  # that an earlier request had too
        self.began_s: float | None = None  # when its prefill did, here or on `prefilled_on`
        self.prefilled_on: str | None = None
        self.transfer_s = 0.0

    @property
    def lead(self) -> Sequence:
        return self.sequences[0]

    @property
    def finished(self) -> bool:
        return all(sequence.finished for sequence in self.sequences)

    @property
    def is_resuming(self) -> bool:
        """Whether it has yet to go on with a stream that began on another worker."""
        return self.queue_position.arrival < 0 and self.began_s is None

    @property
    def reusable_tokens(self) -> int:
        """The most that may come from a cache. The last token must run, for its logits."""
        return len(self.lead.tokens) - 1

    def running_slots(self) -> Ints:
        return ints(*(sequence.slot for sequence in self.sequences if not sequence.finished))

    def note_hit(self, tokens: int) -> None:
        """Record a cache hit. The least counts, since a second try may hit the first one's work."""
        self.cached_tokens = min(self.cached_tokens, tokens)

    def finish(self) -> None:
        for sequence in self.sequences:
            sequence.finish()

    def work_from(self, computed: int) -> Backlog:
        """The prompt work that is left once the lead has this many tokens computed."""
        end = max(computed, len(self.lead.tokens) - 1)
        return Backlog(end - computed, attention_pairs(computed, end))

    @abstractmethod
    def footprint(self) -> Footprint:
        """The room that it needs to catch up with the tokens now known."""

    @abstractmethod
    def on_preempt(self) -> None:
        """Leave one sequence to start again from, or finish, now that the blocks are gone."""

    def on_prefill_began(self, peer: str | None, elapsed_s: float) -> None:  # noqa: B027
        """A peer, or else this worker, has begun the prompt. A preemption does not repeat this."""

    def on_prefill_failed(self) -> None:  # noqa: B027
        """The peer that was to compute the prompt will not send it."""

    def on_start(self) -> None:
        """The lead has its tables, and runs from now on."""
        self.on_progress(self.lead)

    def on_progress(self, sequence: Sequence) -> None:  # noqa: B027
        """A `NO_LOGITS` sequence has computed more, or lost a table. Its windows have not moved."""

    def on_tokens(self, sequence: Sequence, samples: list[Sample]) -> None:
        """A `SAMPLE` sequence has gained its first tokens since it started, or its last."""
        raise NotImplementedError

    def on_grammar_error(self, error: str) -> None:
        """A sequence's guide has failed, and will give no more masks."""
        raise NotImplementedError

    def on_candidates(self, ranked: Iterator[BeamCandidate]) -> BeamChoice:
        """Choose among the next tokens of the `TOP_K` sequences, which come best first.

        It is called for their first, for any that would end an output, and as `BeamChoice` asks.
        """
        raise NotImplementedError

    def plan_chunk(self, plan: Plan) -> None:
        """Add the next chunk of an `OWN_CHUNKS` sequence, and any `LogitsRequest` for it."""
        raise NotImplementedError

    def on_logprobs(self, samples: list[Sample]) -> None:
        """The oldest `LogitsRequest` in flight has its result."""
        raise NotImplementedError
