"""Applies a step's result to the slot table, and tells the groups of their events."""

from collections import deque
from collections.abc import Callable
from itertools import compress, count, groupby
from operator import methodcaller

import numpy as np

from workers.core.arrays import Bools, Ints
from workers.core.cache.block_table import BlockTable
from workers.core.cache.manager import KVCacheManager
from workers.core.scheduler.beam_selector import BeamSelector
from workers.core.scheduler.draft_scheduler import DraftScheduler
from workers.core.scheduler.plan import Chunks
from workers.core.scheduler.sampling import SampleBatch
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.slots import NO_LOGITS, SlotTable
from workers.core.scheduler.step import Drafts, SampleResult, Step, StepResult
from workers.core.scheduler.step_builder import StepInFlight, StepWork
from workers.core.scheduler.verifier import accepted_rows
from workers.protocol.capacity import DRAFT, TARGET
from workers.protocol.requests import TokenColumns

# Takes tokens for the ingress of that number.
SendTokens = Callable[[int, TokenColumns], None]
# Some rows of a `SampleBatch`, in order. In the usual case it is `ALL`.
Rows = Ints | slice
ALL = slice(None)


class StepResultProcessor:
    """Appends the accepted tokens, commits their KV, and rolls back the rest.

    Sequences that had finished before the step ended, as by an abort, are left untouched.
    """

    def __init__(
        self, slots: SlotTable, caches: dict[str, KVCacheManager], send: SendTokens
    ) -> None:
        self._slots, self._caches, self._send = slots, caches, send
        self._block_size = caches[TARGET].block_size
        self._target_hashes = methodcaller("current_hashes", self._block_size)
        self._beams = BeamSelector(slots, caches[TARGET])
        self.streamed_tokens = 0  # that went straight to a report

    def apply(
        self, flight: StepInFlight, result: StepResult, drafts: DraftScheduler
    ) -> Ints | None:
        """If the step had drafts, returns for each slot how many of them left their KV in place."""
        table, step = self._slots, flight.step
        table.steps_applied = flight.number
        aborted, committed = list(table.finished), list[BlockTable]()
        for model, batch in (TARGET, step.batch), (DRAFT, step.draft and step.draft.batch):
            if batch and batch.copies:
                self._caches[model].release_sources(batch.copies)
        gains = None
        if target := flight.target:
            kept = np.minimum(target.ends, table.num_tokens[target.slots])
            if step.samples:
                gains = self._take_samples(step, result, aborted, drafts)
            if gains is not None:
                kept += gains[target.slots]
            committed += self._commit(TARGET, target, kept, aborted, self._target_hashes)
            if step.samples and gains is not None:
                sampled = np.unique(step.samples.chunks)
                self._roll_back(TARGET, flight, target.take(sampled), kept[sampled], aborted)
        if draft := flight.draft:
            # What the draft model wrote for drafts stands as far as the target's does.
            kept = flight.sure_ends(draft)
            if gains is not None:
                # A late mask takes back only the last known token. A chunk that ends before that
                # must stand whole, since the next step may already go on from it.
                own = gains[draft.slots]
                own[(own < 0) & (kept < table.num_tokens[draft.slots])] = 0
                kept = np.maximum(kept + own, draft.starts)
            committed += self._commit(DRAFT, draft, kept, aborted, drafts.hashes)
            self._roll_back(DRAFT, flight, draft, kept, aborted)
        if step.search:
            drafts.on_searched(step.search.roots.samples.slots, result.trees)
            passes = max(len(tree.path_to(len(tree) - 1)) for tree in result.trees)
            flight.work = StepWork(draft_passes=passes)
        elif draft or step.drafts or not step.samples or len(step.samples) != flight.work.sequences:
            self._report_progress(flight)
        if step.drafts:
            table.drafts_in_flight[table.last_step == flight.number] = 0
        for block_table in committed:
            block_table.slide()
        if target and result.logprobs:
            self._take_logprobs(result, target)
        if step.top_k and result.top_k:
            self._beams.advance(step.top_k, result.top_k)
        return gains if step.drafts else None

    def _take_samples(
        self, step: Step, result: StepResult, aborted: list[int], drafts: DraftScheduler
    ) -> Ints | None:
        """Append each sequence's new tokens.

        Returns for each slot how far past its known tokens its KV stands, unless that is 0 for all.
        """
        table, samples, sampled = self._slots, step.samples, result.samples
        assert samples and sampled
        if not (step.drafts or aborted or result.late_slots or drafts.is_active):
            self._append(samples, sampled, ALL, has_runs=False)
            return None
        gains = np.zeros(len(table.mode), np.int64)
        is_kept = accepted_rows(step.drafts, result) if step.drafts else None
        if dropped := aborted + result.late_slots:
            is_live = ~_is_among(samples.slots, dropped)
            is_kept = is_live if is_kept is None else is_kept & is_live
        for slot in result.late_slots:
            # Its guide has not been quick since this step's launch, so no later step builds on it.
            table.length[slot], gains[slot] = table.num_tokens[slot], -1
        rows: Rows = ALL if is_kept is None else is_kept.nonzero()[0]
        if step.drafts:
            assert not isinstance(rows, slice)
            self._score_drafts(step.drafts, samples, rows, drafts)
            rows = self._cut_at_stop_tokens(samples, sampled.tokens[:, 0], rows)
            last = rows[_ends_run(samples.slots[rows])]
            table.length[samples.slots[last]] += step.drafts.depths[last]
            # Drafts leave no recurrent state, so with that they are computed again.
            if not self._caches[TARGET].states:
                gains[samples.slots[last]] = step.drafts.depths[last]
        elif drafts.is_active:
            drafts.on_sampled(samples.slots[rows])
            table.last_node[samples.slots[rows]] = 0
        self._append(samples, sampled, rows, has_runs=step.drafts is not None)
        return gains if step.drafts or result.late_slots else None

    def _score_drafts(
        self, tree: Drafts, samples: SampleBatch, rows: Ints, drafts: DraftScheduler
    ) -> None:
        """Tell the draft scheduler how far each sequence's drafts were accepted."""
        roots = (tree.nodes == 0).nonzero()[0]
        last = rows[_ends_run(samples.slots[rows])]
        owners, slots = roots.searchsorted(last, "right") - 1, samples.slots[last]
        drafts.on_sampled(slots, np.maximum.reduceat(tree.depths, roots)[owners], tree.depths[last])
        self._slots.last_node[slots] = tree.nodes[last]
        if drafts.is_active:
            drafts.stats.record(np.maximum.reduceat(tree.nodes, roots)[owners], tree.depths[last])

    def _cut_at_stop_tokens(self, samples: SampleBatch, tokens: Ints, rows: Ints) -> Ints:
        slots, is_kept = samples.slots[rows], np.ones(len(rows), np.bool_)
        for index in self._stops_among(slots, tokens[rows].tolist()):
            is_kept[index + 1 :] &= slots[index + 1 :] != slots[index]
        return rows[is_kept]

    def _stops_among(self, slots: Ints, tokens: list[int]) -> list[int]:
        any_stops, stop_tokens = self._slots.view(slots).any_stop_tokens, self._slots.stop_tokens
        if not any_stops or any_stops.isdisjoint(tokens):
            return []
        candidates = compress(count(), map(any_stops.__contains__, tokens))
        return [index for index in candidates if tokens[index] in stop_tokens[slots[index]]]

    def _append(
        self, samples: SampleBatch, result: SampleResult, rows: Rows, has_runs: bool
    ) -> None:
        """With `has_runs`, a slot may have several rows, and its last write to a column stands."""
        table = self._slots
        slots = samples.slots if rows is ALL else samples.slots[rows]
        new_tokens, lengths = result.tokens[rows, 0], samples.positions[rows] + 1
        tokens, view = new_tokens.tolist(), table.view(slots)
        deque(map(list.append, view.token_lists, tokens), maxlen=0)
        table.num_tokens[slots], table.last_token[slots] = lengths, new_tokens
        is_event = lengths >= view.notify_at
        if stops := self._stops_among(slots, tokens):
            is_event[stops] = True
        if np.count_nonzero(is_event):
            if has_runs:
                is_event = _is_among(slots, slots[is_event].tolist())
            indices = np.arange(len(samples))[rows]
            self._notify_groups(samples, result, indices[is_event])
            rows, slots = indices[~is_event], slots[~is_event]
            tokens = new_tokens[~is_event].tolist()
        if tokens:
            self._stream(samples, result, rows, slots, tokens)

    def _notify_groups(self, samples: SampleBatch, result: SampleResult, rows: Ints) -> None:
        table, alternatives = self._slots, samples.params["logprobs"]
        for slot, own in groupby(rows.tolist(), samples.slots.item):
            new = [result.sample(row, alternatives.item(row)) for row in own]
            table.groups[slot].on_tokens(table.sequences[slot], new)

    def _stream(
        self, samples: SampleBatch, result: SampleResult, rows: Rows, slots: Ints, tokens: list[int]
    ) -> None:
        """Put these rows' tokens into the reports, with no object for each."""
        self.streamed_tokens += len(slots)
        if (ingress := self._slots.view(slots).common_ingress) is not None:
            self._send(ingress, self._columns(samples, result, rows, slots, tokens))
            return
        indices, ingresses = np.arange(len(samples))[rows], self._slots.ingress[slots]
        for ingress in np.unique(ingresses).tolist():
            own = ingresses == ingress
            part = indices[own], slots[own], list(compress(tokens, own))
            self._send(ingress, self._columns(samples, result, *part))

    def _columns(
        self, samples: SampleBatch, result: SampleResult, rows: Rows, slots: Ints, tokens: list[int]
    ) -> TokenColumns:
        with_logprobs = {}
        if result.logprobs:
            indices, alternatives = np.arange(len(samples))[rows], samples.params["logprobs"][rows]
            for index in (alternatives >= 0).nonzero()[0].tolist():
                with_logprobs[index] = result.sample(indices.item(index), alternatives.item(index))
        return TokenColumns(self._slots.view(slots).output_keys, tokens, with_logprobs)

    def _commit(
        self,
        model: str,
        chunks: Chunks,
        kept: Ints,
        aborted: list[int],
        hashes: Callable[[Sequence], list[bytes]],
    ) -> list[BlockTable]:
        """Record the computed tokens, and return the tables whose windows may have moved."""
        cache = self._caches[model]
        if aborted:
            is_live = ~_is_among(chunks.slots, aborted)
            chunks, kept = chunks.take(is_live), kept[is_live]
        cache.storage.computed[chunks.rows] = kept
        due = (kept >= cache.storage.commit_at[chunks.rows]).nonzero()[0]
        if not len(due):
            return []
        sequences: list[Sequence] = self._slots.sequences[chunks.slots[due]].tolist()
        for sequence, computed in zip(sequences, kept[due].tolist(), strict=True):
            sequence.tables[model].commit(computed, hashes(sequence))
        return [sequence.tables[model] for sequence in sequences] if cache.has_windows else []

    def _roll_back(
        self, model: str, flight: StepInFlight, chunks: Chunks, kept: Ints, aborted: list[int]
    ) -> None:
        """Move each table's schedule by what stands, and free the blocks that no step will use."""
        table, storage = self._slots, self._caches[model].storage
        is_live = ~_is_among(chunks.slots, aborted)
        chunks, kept = chunks.take(is_live), kept[is_live]
        storage.scheduled[chunks.rows] += kept - flight.sure_ends(chunks)
        is_idle = table.last_step[chunks.slots] == flight.number
        frees_blocks = is_idle & (storage.writable[chunks.rows] - kept >= self._block_size)
        if self._caches[TARGET].states:  # EAGLE drafts from its KV of those that were accepted
            frees_blocks &= table.num_tokens[chunks.slots] - kept <= 1
        for sequence in table.sequences[chunks.slots[frees_blocks]].tolist():
            sequence.tables[model].roll_back()

    def _report_progress(self, flight: StepInFlight) -> None:
        table = self._slots
        slots = np.concatenate([chunks.slots for chunks in (flight.target, flight.draft) if chunks])
        for slot in dict.fromkeys(slots[table.mode[slots] == NO_LOGITS].tolist()):
            if slot not in table.finished:
                table.groups[slot].on_progress(table.sequences[slot])

    def _take_logprobs(self, result: StepResult, chunks: Chunks) -> None:
        table = self._slots
        for chunk, samples in result.logprobs.items():
            if (slot := chunks.slots.item(chunk)) not in table.finished:
                table.groups[slot].on_logprobs(samples)


def _is_among(slots: Ints, chosen: list[int]) -> Bools:
    is_chosen = np.zeros(max([slots.max(initial=0), *chosen]) + 1, np.bool_)
    is_chosen[chosen] = True
    return is_chosen[slots]


def _ends_run(slots: Ints) -> Bools:
    """For each entry, whether the next one differs or there is none."""
    is_last: Bools = np.append(slots[1:], -1)[: len(slots)] != slots
    return is_last
