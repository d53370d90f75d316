"""A sequence: its known tokens and, in each model's cache, a table of those that are computed."""

from collections.abc import Iterable

from kvtransfer.prompt import Prompt
from workers.core.cache.block_table import BlockTable
from workers.core.scheduler.sampling import SampleRequest
from workers.core.scheduler.slots import NO_LOGITS, NO_TABLE, OWN_CHUNKS, TOP_K, SlotTable
from workers.protocol.capacity import DRAFT
from workers.protocol.hashing import extend_hashes
from workers.protocol.requests import OutputKey


class Sequence:
    """One choice, one beam, or a prompt. While it runs, its counters are in a `SlotTable`."""

    __slots__ = (
        "__weakref__",
        "_slots",
        "draft_hashes",
        "finished",
        "hashes",
        "max_computed",
        "may_draft",
        "mode",
        "prompt",
        "sampling",
        "slot",
        "tables",
        "tokens",
    )

    def __init__(
        self, prompt: Prompt, max_computed: int, mode: int = NO_LOGITS, output: Iterable[int] = ()
    ) -> None:
        self.prompt = prompt
        self.tokens = [*prompt.tokens, *output]
        self.max_computed = max_computed  # it ends before it needs more tokens in the cache
        self.mode = mode
        self.sampling: SampleRequest | None = None
        self.may_draft = False
        self.hashes: list[bytes] = []
        self.draft_hashes: list[bytes] = []  # only where they differ from the target's
        self.tables: dict[str, BlockTable] = {}  # by model; the draft's is optional
        self.slot = -1
        self.finished = False
        self._slots: SlotTable | None = None

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt.tokens)

    @property
    def in_flight(self) -> bool:
        """Whether a step that has been launched, and not yet applied, uses its blocks."""
        slots = self._slots
        return slots is not None and slots.last_step.item(self.slot) > slots.steps_applied

    def current_hashes(self, block_size: int) -> list[bytes]:
        extend_hashes(self.hashes, self.prompt, self.tokens, block_size)
        return self.hashes

    def start(self, slots: SlotTable, group: object, tables: dict[str, BlockTable]) -> None:
        """Take a slot, and run from the KV in `tables`."""
        self._slots, self.slot, self.tables = slots, slots.allocate(), tables
        slot = self.slot
        slots.sequences[slot], slots.groups[slot], slots.tokens[slot] = self, group, self.tokens
        # With a limit of 0, the scheduler finds nothing to compute and leaves that to the group.
        slots.max_computed[slot] = 0 if self.mode == OWN_CHUNKS else self.max_computed
        slots.mode[slot], slots.prompt_tokens[slot] = self.mode, self.prompt_tokens
        slots.last_step[slot] = slots.notify_at[slot] = slots.drafts_in_flight[slot] = 0
        slots.may_draft[slot], slots.last_node[slot] = self.may_draft, -1
        slots.drafts_accepted[slot] = slots.drafts_tried[slot] = 0
        slots.drafted_at[slot] = len(self.tokens)
        slots.adapter_slot[slot] = slots.adapters.slot_of(self.prompt.adapter)
        slots.num_tokens[slot] = slots.length[slot] = len(self.tokens)
        slots.last_token[slot] = self.tokens[-1]
        if self.mode == TOP_K:  # its first step is an event, which sets a beam's other columns
            slots.lead_beam[slot], slots.beam_count[slot] = slot, 1
            slots.beam_rank[slot] = slots.beam_score[slot] = 0
            slots.beam_logprobs[slot] = None
        for model, table in tables.items():
            slots.table_rows[model][slot] = table.row
        if sampling := self.sampling:
            slots.requests[slot], slots.params[slot] = sampling, sampling.record()
            slots.stop_tokens[slot] = sampling.stop_tokens
        else:
            slots.params["features"][slot] = 0

    def fork_from(self, parent: "Sequence") -> None:
        """Start in the parent's group, from all that it has computed: a prefix of our tokens."""
        slots = parent._running_in()
        self.hashes = self.hashes or list(parent.hashes)
        tables = {model: table.fork() for model, table in parent.tables.items()}
        self.start(slots, slots.groups[parent.slot], tables)

    def follow(self, parent: "Sequence", block_size: int) -> int:
        """Take the tokens of another beam of its search. Returns the full blocks that they shared.

        It copies only what follows those. The `BeamSelector` sees to its KV and its slot's columns.
        """
        common = len(self.hashes)
        while common and self.hashes[common - 1] != parent.hashes[common - 1]:
            common -= 1
        start = common * block_size
        if self.sampling and self.sampling.params.has_penalties:
            self._uncount_what_differs(parent, start)
        self.tokens[start:], self.hashes[common:] = parent.tokens[start:], parent.hashes[common:]
        return common

    def stream_to(self, ingress: int, key: OutputKey) -> None:
        """Send its tokens straight to that ingress's report from now on, all but the last."""
        slots = self._running_in()
        slots.ingress[self.slot], slots.output_keys[self.slot] = ingress, key
        slots.notify_at[self.slot] = self.max_computed + 1
        slots.version += 1

    def add_draft_table(self, table: BlockTable) -> None:
        slots = self._running_in()
        self.tables[DRAFT], slots.table_rows[DRAFT][self.slot] = table, table.row
        slots.drafted_at[self.slot] = len(self.tokens)

    def drop_draft_table(self) -> None:
        self._running_in().table_rows[DRAFT][self.slot] = NO_TABLE
        self.tables.pop(DRAFT).release()

    def finish(self) -> None:
        """Compute no more. It keeps its blocks until the scheduler reaps it."""
        self.finished = True
        if self._slots is not None:
            self._slots.finished[self.slot] = None
            self._slots.version += 1

    def release(self) -> None:
        """Give up its blocks and its slot. It may start again later."""
        for table in self.tables.values():
            table.release()
        if self._slots is not None:
            self._slots.free(self.slot)
        self._slots, self.slot, self.tables = None, -1, {}

    def _running_in(self) -> SlotTable:
        assert self._slots is not None
        return self._slots

    def _uncount_what_differs(self, parent: "Sequence", position: int) -> None:
        """Have the next step uncount its tokens from the first that differs, here or later."""
        while position < len(self.tokens) and self.tokens[position] == parent.tokens[position]:
            position += 1
        slots = self._running_in()
        counted = slots.counted_tokens.item(self.slot)
        if counted > position and slots.params["count_row"][self.slot] >= 0:
            slots.removed_tokens.setdefault(self.slot, []).extend(self.tokens[position:counted])
            slots.counted_tokens[self.slot] = position
