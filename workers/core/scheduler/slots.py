"""The persistent table of running sequences, with a column for everything that a step reads."""

from array import array
from functools import cached_property
from heapq import heappop, heappush
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workers.core.arrays import Ints, Objects, grown, offsets_of
from workers.core.scheduler.adapter_slots import AdapterSlots
from workers.core.scheduler.sampling import GRAMMAR, PARAMS_DTYPE, PENALTIES
from workers.protocol.requests import pack_keys

# Values of the `mode` column: what a sequence needs of the logits after its last token.
NO_LOGITS = 0  # it only fills the cache, and its group hears of each chunk
SAMPLE = 1
TOP_K = 2  # a beam's candidates
OWN_CHUNKS = 3  # its group plans each chunk, and says which rows to read

NO_TABLE = -1


class SlotTable:
    """A sequence has a slot from its admission until it releases its blocks.

    A step reads and writes whole columns. `Sequence` writes single entries, when an event happens.
    """

    def __init__(self, models: list[str], adapters: AdapterSlots) -> None:
        self.num_tokens = _column()  # known on the host
        self.length = _column()  # the same, and one for each step in flight that samples it
        self.max_computed = _column()  # the sequence ends before it needs more in the cache
        self.prompt_tokens = _column()
        self.last_token = _column()
        self.mode = _column()
        self.last_step = _column()  # the number of the last step that has a chunk of it
        self.sampled_row = _column()  # its root among the sampled rows of that step
        self.table_rows = {model: _column() for model in models}  # in each `TableStorage`
        self.params = np.zeros(0, PARAMS_DTYPE)
        self.counted_tokens = _column()  # those that its row of the device's counts has
        self.adapters = adapters
        self.adapter_slot = _column()  # among those of `adapters`

        # Sampled tokens go straight to the report for `ingress`, under the choice's `output_keys`.
        # From `notify_at` tokens on they go to its group: the first output, and the last.
        self.ingress = _column()
        self.notify_at = _column()
        self.output_keys: Objects = np.zeros(0, object)

        self.may_draft = np.zeros(0, np.bool_)
        # Those of its last step. Each that is accepted adds to `length`, and moves its tables on.
        self.drafts_in_flight = _column()
        self.last_node = _column()  # the last accepted row of its last sample, or -1 before any
        self.drafted_at = _column()  # its `num_tokens` when it last had drafts, or started
        self.drafts_accepted = np.zeros(0, np.float64)  # both fade with each sample
        self.drafts_tried = np.zeros(0, np.float64)

        # Of a beam:
        self.lead_beam = _column()  # the slot of its search's first sequence
        self.beam_count = _column()  # in its search
        self.beam_rank = _column()  # its place there by score, the best being 0
        self.beam_score = np.zeros(0, np.float64)
        self.beam_logprobs: Objects = np.zeros(0, object)  # a `SampleChain`, or None
        self.length_penalty = np.zeros(0, np.float64)  # these two are from its last `BeamChoice`
        self.score_to_beat = np.zeros(0, np.float64)
        self.has_candidates = np.zeros(0, np.bool_)  # and waits for those of the other beams
        self.candidate_logprobs: Objects = np.zeros(0, object)  # a `SampleResult`, and its row

        # The objects behind each slot. They are typed by their users, which import this module.
        self.sequences: Objects = np.zeros(0, object)
        self.groups: Objects = np.zeros(0, object)
        self.requests: Objects = np.zeros(0, object)  # each a `SampleRequest`
        self.tokens: Objects = np.zeros(0, object)  # each a list
        self.stop_tokens: Objects = np.zeros(0, object)  # each a set

        self.finished: dict[int, None] = {}  # slots that wait for their steps in flight to end
        self.removed_tokens: dict[int, list[int]] = {}  # still in a beam's counts, by slot
        self.steps_applied = 0
        self.version = 0  # rises when a sequence starts or ends, or its settings change
        self._free: list[int] = []
        self._view = SlotView(self, _column())

    def __len__(self) -> int:
        return len(self.mode) - len(self._free)

    def allocate(self) -> int:
        if not self._free:
            self._grow()
        self.version += 1
        return heappop(self._free)  # the lowest, since only so many slots can draft

    def free(self, slot: int) -> None:
        self.version += 1
        self.finished.pop(slot, None)
        self.removed_tokens.pop(slot, None)
        self.has_candidates[slot] = False
        self.beam_logprobs[slot] = self.candidate_logprobs[slot] = None
        for rows in self.table_rows.values():
            rows[slot] = NO_TABLE
        self.sequences[slot] = self.groups[slot] = self.requests[slot] = self.tokens[slot] = None
        heappush(self._free, slot)

    def view(self, slots: Ints) -> "SlotView":
        """The settings of these slots. Steps that pass the same array share one view."""
        if self._view.slots is not slots or self._view.version != self.version:
            self._view = SlotView(self, slots)
        return self._view

    def gather_tokens(self, slots: Ints, starts: Ints, ends: Ints) -> Ints:
        """The tokens of these chunks, end to end. Those not yet known have arbitrary values."""
        lengths = ends - starts
        tokens = self.last_token[slots].repeat(lengths)
        earlier = (starts + 1 < self.num_tokens[slots]).nonzero()[0]
        if len(earlier):
            rows = offsets_of(lengths)
            for index in earlier.tolist():
                known = self.tokens[slots[index]][starts[index] : ends[index]]
                tokens[rows[index] : rows[index] + len(known)] = array("I", known)
        return tokens

    def _grow(self) -> None:
        old = len(self.mode)
        new = max(16, 2 * old)
        columns: dict[str, Any] = vars(self)
        for name, column in columns.items():
            if isinstance(column, np.ndarray):
                columns[name] = grown(column, new)
        for model, rows in self.table_rows.items():
            self.table_rows[model] = grown(rows, new)
            self.table_rows[model][old:] = NO_TABLE
        self._free = list(range(old, new))


class SlotView:
    """Some slots' columns that only an event changes, each gathered when it is first read."""

    def __init__(self, table: SlotTable, slots: Ints) -> None:
        self.slots, self.version, self._table = slots, table.version, table

    @cached_property
    def common_mode(self) -> int | None:
        """The mode of them all, if they have the same."""
        return _common_value(self._table.mode[self.slots])

    @cached_property
    def common_ingress(self) -> int | None:
        return _common_value(self._table.ingress[self.slots])

    @cached_property
    def all_streaming(self) -> bool:
        """Whether each has given its first token."""
        return bool(self._table.notify_at[self.slots].all())

    @cached_property
    def notify_at(self) -> Ints:
        return self._table.notify_at[self.slots]

    @cached_property
    def params(self) -> NDArray[np.void]:
        return self._table.params.take(self.slots)

    @cached_property
    def features(self) -> int:
        return int(np.bitwise_or.reduce(self.params["features"]))

    @cached_property
    def max_logprobs(self) -> int:
        return int(self.params["logprobs"].max())

    @cached_property
    def penalised(self) -> tuple[Ints, Ints, bool]:
        """The slots that have penalties, their rows of token counts, and whether any lacks one."""
        has_penalties = self.params["features"] & PENALTIES != 0
        rows = self.params["count_row"][has_penalties]
        return self.slots[has_penalties], rows, bool((rows < 0).any())

    @cached_property
    def guided(self) -> list[tuple[int, int]]:
        """The index and the slot of each that has a grammar."""
        indices = (self.params["features"] & GRAMMAR).nonzero()[0]
        return list(zip(indices.tolist(), self.slots[indices].tolist(), strict=True))

    @cached_property
    def requests(self) -> Objects:
        return self._table.requests[self.slots]

    @cached_property
    def token_lists(self) -> list[list[int]]:
        return list(self._table.tokens[self.slots])

    @cached_property
    def any_stop_tokens(self) -> frozenset[int]:
        return frozenset[int]().union(*set(self._table.stop_tokens[self.slots]))

    @cached_property
    def output_keys(self) -> bytes:
        return pack_keys(self._table.output_keys[self.slots].tolist())


def _common_value(column: Ints) -> int | None:
    return None if np.count_nonzero(column != column[0]) else column.item(0)


def _column() -> Ints:
    return np.zeros(0, np.int64)
