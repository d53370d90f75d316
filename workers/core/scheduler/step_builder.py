"""Turns a plan into the arrays of a `Step`, and marks its sequences as in flight."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from workers.core.arrays import Ints, offsets_of
from workers.core.cache.manager import KVCacheManager
from workers.core.scheduler.batch import Batch, BatchAdapters, PageTable, Shifts
from workers.core.scheduler.plan import Chunks, Plan, PlannedSearch
from workers.core.scheduler.sampling import MIN_TOKENS, PENALTIES, READS_HISTORY, SampleBatch
from workers.core.scheduler.slots import SAMPLE, TOP_K, SlotTable
from workers.core.scheduler.state_access import assign_states
from workers.core.scheduler.step import (
    DraftBatch,
    DraftRoots,
    Drafts,
    DraftSearch,
    PendingTokens,
    Step,
)
from workers.core.scheduler.token_counts import TokenCountTracker
from workers.protocol.capacity import DRAFT, TARGET
from workers.protocol.latency import attention_pairs


class StepWork(NamedTuple):
    """The size of a step, for the models of its duration. The first three leave out the drafts."""

    sequences: int = 0
    tokens: int = 0
    prompt_pairs: int = 0  # query-key pairs of the chunks that have several tokens
    has_prompts: bool = False
    draft_rows: int = 0  # in a step with no prompt, the rows beyond one for each sequence
    draft_passes: int = 0

    @property
    def is_search(self) -> bool:
        return self.draft_passes > 0 and not self.sequences


@dataclass(slots=True)
class StepInFlight:
    """A launched step, with what the scheduler needs in order to apply its result."""

    number: int
    work: StepWork
    step: Step = field(default_factory=Step)
    target: Chunks | None = None
    draft: Chunks | None = None
    drafts_by_slot: Ints | None = None
    prefilled_tokens: int = 0

    def sure_ends(self, chunks: Chunks) -> Ints:
        """Where these of its chunks end if none of its drafts is accepted."""
        if self.drafts_by_slot is None:
            return chunks.ends
        return chunks.ends - self.drafts_by_slot[chunks.slots]

    def shift(self, by_slot: Ints) -> None:
        """Make the positions exact, now that the step before has accepted this many drafts."""
        self.target = self.target and self.target.shifted(by_slot)
        self.draft = self.draft and self.draft.shifted(by_slot)
        if samples := self.step.samples:
            samples.positions = samples.positions + by_slot[samples.slots]


class StepBuilder:
    """Gathers a step's columns from the slot table. Nothing here reads a sequence's history."""

    def __init__(
        self, slots: SlotTable, caches: dict[str, KVCacheManager], count_rows: int
    ) -> None:
        self._slots, self._caches = slots, caches
        self._counts = TokenCountTracker(slots, count_rows)
        self._has_states = caches[TARGET].states is not None
        self._number = 0

    def build(self, plan: Plan, draft_input_shift: int) -> StepInFlight:
        self._number += 1
        flight = StepInFlight(self._number, StepWork(has_prompts=plan.has_prompts))
        flight.target, flight.draft = plan.chunks(TARGET), plan.chunks(DRAFT)
        if chunks := flight.draft:
            starts, ends = chunks.starts + draft_input_shift, chunks.ends + draft_input_shift
            tokens = self._slots.gather_tokens(chunks.slots, starts, ends)
            target_chunks = self._chunk_of_slot(flight.target)[chunks.slots]
            batch = self._batch(plan, DRAFT, chunks)
            # A draft model whose input is a token ahead gets it from this step's own samples.
            pending = None if draft_input_shift else self._pending(chunks, batch)
            flight.step.draft = DraftBatch(batch, tokens, target_chunks, pending)
            for slot, tree in plan.trees.items() if draft_input_shift else ():
                batch.trees |= dict.fromkeys((chunks.slots == slot).nonzero()[0].tolist(), tree)
        if flight.target:
            self._build_target(plan, flight, flight.target)
        if plan.search:
            self._build_search(plan.search, flight, draft_input_shift)
        return flight

    def _build_search(self, search: PlannedSearch, flight: StepInFlight, input_shift: int) -> None:
        table, step, slots = self._slots, flight.step, search.slots
        table.last_step[slots] = self._number
        rows, lengths = np.arange(len(slots)), table.length[slots]
        samples = self._sample_batch(rows, slots, rows, lengths)
        self._count_tokens(step, samples)
        own_chunks = self._chunk_of_slot(flight.draft)[slots]
        roots = DraftRoots(
            samples, search.counts, table.last_node[slots], own_chunks, lengths - input_shift
        )
        step.tokens, step.search = table.last_token[slots], DraftSearch(roots, search.limits)
        if chunks := flight.draft:
            # A draft model keeps its KV of all but the last known token, and the rest is scratch.
            kept = chunks.starts if input_shift else table.length[chunks.slots] - 1
            flight.drafts_by_slot = np.zeros(len(table.mode), np.int64)
            flight.drafts_by_slot[chunks.slots] = chunks.ends - kept
            self._caches[DRAFT].storage.scheduled[chunks.rows] = kept

    def _batch(self, plan: Plan, model: str, chunks: Chunks) -> Batch:
        cache = self._caches[model]
        storage = cache.storage
        storage.scheduled[chunks.rows] = chunks.ends
        self._slots.last_step[chunks.slots] = self._number
        offsets = storage.offsets[chunks.rows]
        pages = {
            pool.id: PageTable(storage.block_ids[index], offsets)
            for index, pool in enumerate(cache.paged_pools)
        }
        batch = Batch(cache.block_size, chunks.starts, chunks.ends, pages, storage=storage)
        if plan.follows_drafts and (limits := self._slots.drafts_in_flight[chunks.slots]).any():
            batch.shifts = Shifts(
                np.where(limits, self._slots.sampled_row[chunks.slots], -1), limits
            )
        if np.count_nonzero(storage.has_copy):
            batch.copies = cache.take_copies(chunks.rows)
        return batch

    def _build_target(self, plan: Plan, flight: StepInFlight, chunks: Chunks) -> None:
        table, step, slots = self._slots, flight.step, chunks.slots
        step.batch = batch = self._batch(plan, TARGET, chunks)
        if loaded := table.adapters.loaded:
            batch.adapters = BatchAdapters(table.adapter_slot[slots], loaded)
        step.pending = self._pending(chunks, batch)
        # Where each chunk ends without its drafts, and its row that holds the token before that.
        ends, last_rows, drafts = chunks.ends, batch.row_starts[1:] - 1, None
        if plan.drafts is not None:
            drafts = np.zeros(len(slots), np.int64)
            drafts[: len(plan.drafts)] = plan.drafts
            ends, last_rows = ends - drafts, last_rows - drafts
        if self._has_states:
            batch.states = assign_states(plan, chunks, drafts)
        reads = (ends == table.length[slots]).nonzero()[0]
        sampled, ranked = reads, reads[:0]
        if table.view(slots).common_mode != SAMPLE:
            modes = table.mode[slots[reads]]
            sampled, ranked = reads[modes == SAMPLE], reads[modes == TOP_K]
        if batch.only_decodes and len(reads) == len(slots):
            step.tokens = table.last_token[slots]
        else:
            step.tokens = table.gather_tokens(slots, chunks.starts, chunks.ends)
        if plan.extra_tokens or plan.trees or plan.logits_requests:
            self._add_extras(plan, step, batch, chunks)
        if len(ranked):
            step.top_k = self._sample_batch(ranked, slots, last_rows, ends)
        if len(sampled):
            step.samples = samples = self._sample_batch(sampled, slots, last_rows, ends)
            table.length[samples.slots] = samples.positions + 1
            if batch.shifts:
                samples.shift_sources, samples.shift_limits = (c[sampled] for c in batch.shifts)
            table.sampled_row[samples.slots] = np.arange(len(samples))
            if plan.follows_drafts:
                table.drafts_in_flight[samples.slots] = 0
        self._measure(plan, flight, batch, ends)
        self._count_tokens(step, step.samples, step.top_k)
        if drafts is not None:
            self._add_drafts(flight, batch, drafts[sampled])
        if step.samples and step.samples.features & READS_HISTORY:
            step.samples.unseen = _unseen_rows(step, step.samples)

    def _add_extras(self, plan: Plan, step: Step, batch: Batch, chunks: Chunks) -> None:
        chunk_of = self._chunk_of_slot(chunks)
        batch.trees = {chunk_of.item(slot): tree for slot, tree in plan.trees.items()}
        step.logits_requests = {chunk_of.item(s): r for s, r in plan.logits_requests.items()}
        for slot, extra in plan.extra_tokens.items():
            index, known = chunk_of[slot], self._slots.num_tokens[slot]
            start, end = max(known, chunks.starts[index]), chunks.ends[index]
            if end > start:
                last = batch.row_starts[index + 1]
                step.tokens[last - (end - start) : last] = extra[start - known : end - known]

    def _sample_batch(self, chunks: Ints, slots: Ints, rows: Ints, ends: Ints) -> SampleBatch:
        if len(chunks) < len(slots):
            slots, rows, ends = slots[chunks], rows[chunks], ends[chunks]
        table, view = self._slots, self._slots.view(slots)
        if view.features & MIN_TOKENS:
            is_long_enough = ends >= view.params["min_length"]
            if len(done := slots[is_long_enough & (view.params["features"] & MIN_TOKENS > 0)]):
                table.params["features"][done] &= ~MIN_TOKENS  # so they may be plain greedy again
                table.version += 1
                view = table.view(slots)
        columns = view.params, view.requests, view.features, view.max_logprobs
        return SampleBatch(slots, chunks, rows, ends, *columns)

    def _pending(self, chunks: Chunks, batch: Batch) -> PendingTokens | None:
        """The rows that reach a token in flight. Only a draft model's chunk starts before it."""
        table = self._slots
        if self._number == table.steps_applied + 1:
            return None
        known = table.num_tokens[chunks.slots]
        own = ((table.length[chunks.slots] > known) & (chunks.ends > known)).nonzero()[0]
        if not len(own):
            return None
        offsets = (known - chunks.starts)[own]
        rows, sources = batch.row_starts[own] + offsets, table.sampled_row[chunks.slots[own]]
        is_sample = np.ones(len(own), np.bool_)
        # After drafts, that chunk begins with the last one accepted, which the host cannot name.
        if batch.shifts and len(earlier := offsets.nonzero()[0]):
            rows, sources = np.append(rows, rows[earlier] - 1), np.append(sources, sources[earlier])
            is_sample = np.arange(len(rows)) < len(own)
        return PendingTokens(rows, sources, is_sample)

    def _count_tokens(self, step: Step, *reads: SampleBatch | None) -> None:
        batches = [b for b in reads if b and b.features & PENALTIES]
        if batches:
            slots = np.concatenate([b.slots for b in batches]) if batches[1:] else batches[0].slots
            step.counts = self._counts.update(slots, self._number)
            for batch in batches if step.counts.prompts else ():
                batch.params = self._slots.params.take(batch.slots)  # some have new rows

    def _add_drafts(self, flight: StepInFlight, batch: Batch, counts: Ints) -> None:
        """Follow each sampled sequence's row with a row for each of its `counts` drafts."""
        step, sequences = flight.step, flight.step.samples
        assert sequences
        roots = offsets_of(counts + 1)[:-1]
        owners = np.arange(len(counts)).repeat(counts + 1)
        nodes = np.arange(len(owners)) - roots[owners]
        depths, parents = nodes.copy(), np.arange(len(owners)) - (nodes > 0)
        for index in counts.nonzero()[0].tolist() if batch.trees else ():
            if tree := batch.trees.get(sequences.chunks.item(index)):
                first = roots[index] + 1
                depths[first : first + len(tree)] = tree.depths
                parents[first : first + len(tree)] = np.add(tree.parents, first)
        step.samples = samples = sequences.take(owners)
        samples.rows += nodes
        samples.positions += depths
        drafting = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        table, slots = self._slots, sequences.slots[drafting]
        is_pending = sequences.positions[drafting] > table.num_tokens[slots]
        step.drafts = Drafts(
            parents,
            depths,
            nodes,
            roots[drafting],
            counts[drafting],
            np.where(is_pending, 0, table.last_node[slots]),
            self._chunk_of_slot(flight.draft)[slots],
        )
        table.sampled_row[sequences.slots], table.drafts_in_flight[slots] = roots, counts[drafting]
        flight.drafts_by_slot = np.zeros(len(table.mode), np.int64)
        flight.drafts_by_slot[sequences.slots] = counts
        # The next step goes on from where these tables stand if no draft is accepted.
        for model, chunks in (TARGET, flight.target), (DRAFT, flight.draft):
            if chunks:
                scheduled = self._caches[model].storage.scheduled
                scheduled[chunks.rows] -= flight.drafts_by_slot[chunks.slots]

    def _measure(self, plan: Plan, flight: StepInFlight, batch: Batch, ends: Ints) -> None:
        """`ends` leave out the drafts, and the step's samples do not have them yet."""
        tokens, pairs = len(ends), 0
        if not batch.only_decodes:
            is_long = ends - batch.starts > 1
            spans = zip(batch.starts[is_long].tolist(), ends[is_long].tolist(), strict=True)
            for start, end in spans:
                tokens += end - start - 1
                pairs += attention_pairs(start, end)
        drafts = batch.num_rows - len(ends), plan.draft_passes
        flight.work = StepWork(len(ends), tokens, pairs, plan.has_prompts, *drafts)
        flight.prefilled_tokens = tokens
        for read in flight.step.samples, flight.step.top_k:
            if read and self._slots.view(read.slots).all_streaming:
                flight.prefilled_tokens -= len(read)
            elif read:
                is_output = read.positions > self._slots.prompt_tokens[read.slots]
                flight.prefilled_tokens -= int(np.count_nonzero(is_output))

    def _chunk_of_slot(self, chunks: Chunks | None) -> Ints:
        """For every slot, the index of its chunk among these, or -1."""
        indices = np.full(len(self._slots.mode), -1, np.int64)
        if chunks:
            indices[chunks.slots] = np.arange(len(chunks.slots))
        return indices


def _unseen_rows(step: Step, samples: SampleBatch) -> Ints | None:
    if not (step.drafts or step.pending):
        return None
    is_unseen = np.zeros(len(samples), np.bool_)
    if step.pending:
        is_unseen[samples.rows.searchsorted(step.pending.rows)] = True
    if not (drafts := step.drafts):
        return np.where(is_unseen, samples.rows, -1)[:, None]
    is_unseen |= drafts.depths > 0
    height = int(drafts.depths.max()) + 1
    unseen, ancestors = np.empty((len(samples), height), np.int64), np.arange(len(samples))
    for distance in range(height):
        is_on_path = is_unseen[ancestors] & (drafts.depths >= distance)
        unseen[:, -1 - distance] = np.where(is_on_path, samples.rows[ancestors], -1)
        ancestors = drafts.parents[ancestors]
    return unseen
