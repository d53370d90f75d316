"""Chooses the beams that go on after a step, for all searches at once."""

from collections import deque
from collections.abc import Iterator
from itertools import compress, count, repeat
from typing import NamedTuple

import numpy as np

from workers.core.arrays import Bools, Floats, Ints, Objects, ints
from workers.core.cache.manager import KVCacheManager
from workers.core.scheduler.group import BeamCandidate, SequenceGroup
from workers.core.scheduler.sampling import SampleBatch
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.slots import SlotTable
from workers.core.scheduler.step import SampleResult
from workers.protocol.capacity import TARGET
from workers.protocol.requests import Sample


class _Ranking(NamedTuple):
    """The candidates of some searches, search by search, and in each the best first."""

    starts: Ints  # for each beam, where its search's candidates start
    slots: Ints  # of the beam that each continues
    columns: Ints  # its place among that beam's candidates
    scores: Floats  # of the whole path


class _Survivors(NamedTuple):
    """The next beams of some searches, search by search, and in each the best first."""

    parents: Ints  # the slot of the beam that each continues
    tokens: Ints
    scores: Floats
    ranks: Ints
    beams: Ints  # the slots of the same searches, which are as many

    def where(self, mask: Bools) -> "_Survivors":
        return _Survivors._make(column[mask] for column in self)


class BeamSelector:
    """Goes on with the best candidates of each search, as many as it has beams.

    A group is called only for an event: when one of those would end a path, or when the group has
    asked for its next candidates. A search's beams may run in several steps, and wait for the last.
    """

    def __init__(self, slots: SlotTable, cache: KVCacheManager) -> None:
        self._slots, self._cache = slots, cache
        # Each beam's latest candidates, as [slot, column].
        self._tokens = np.zeros((0, 0), np.int64)
        self._scores = np.zeros((0, 0), np.float32)

    def advance(self, rows: SampleBatch, result: SampleResult) -> None:
        """Take these beams' candidates, and add a token to each search that has all of its own."""
        self._store(rows, result)
        if not len(beams := self._take_complete_searches()):
            return
        table, ranking = self._slots, self._rank(beams)
        ranks = table.beam_rank[beams]
        best = ranking.starts + ranks
        parents = ranking.slots[best]
        tokens = self._tokens[parents, ranking.columns[best]]
        survivors = _Survivors(parents, tokens, ranking.scores[best], ranks, beams)
        if (has_event := self._has_event(survivors)).any():
            parts = [survivors.where(~has_event)]
            for index in (has_event & (ranks == 0)).nonzero()[0].tolist():
                parts += self._ask_group(beams.item(index), ranking, ranking.starts.item(index))
            survivors = _Survivors(*map(np.concatenate, zip(*parts, strict=True)))
        self._continue_with(survivors)

    def _store(self, rows: SampleBatch, result: SampleResult) -> None:
        assert result.scores is not None
        table, columns = self._slots, result.tokens.shape[1]
        more = len(table.mode) - len(self._tokens), max(0, columns - self._tokens.shape[1])
        if any(more):
            padding = [(0, size) for size in more]
            self._tokens, self._scores = (
                np.pad(self._tokens, padding),
                np.pad(self._scores, padding),
            )
        self._tokens[rows.slots, :columns] = result.tokens
        self._scores[rows.slots, :columns] = result.scores
        if not (is_number := result.scores < np.inf).all():  # a beam that overflowed ranks last
            self._scores[rows.slots[~is_number.all(1)]] = -np.inf
        table.has_candidates[rows.slots] = True
        if rows.max_logprobs >= 0:
            for row in (rows.params["logprobs"] >= 0).nonzero()[0].tolist():
                table.candidate_logprobs[rows.slots.item(row)] = result, row

    def _take_complete_searches(self) -> Ints:
        """The beams of the searches that have all their candidates, by search and then by rank."""
        table = self._slots
        table.has_candidates[list(table.finished)] = False
        beams = table.has_candidates.nonzero()[0]
        leads = table.lead_beam[beams]
        beams = beams[np.bincount(leads)[leads] == table.beam_count[beams]]
        table.has_candidates[beams] = False
        in_order: Ints = beams[np.lexsort((table.beam_rank[beams], table.lead_beam[beams]))]
        return in_order

    def _rank(self, beams: Ints) -> _Ranking:
        """Ties go to the better beam, and then to its earlier candidate, as in `transformers`."""
        table = self._slots
        wanted, leads = table.params["candidates"][beams], table.lead_beam[beams]
        scores = table.beam_score[beams, None] + self._scores[beams, : wanted.max()]
        # Up to this column, a search's beams have between them all the survivors that it needs,
        # whichever tokens stop. So what scores below all of those is not worth sorting.
        last_needed = np.minimum(wanted - table.beam_count[beams], scores.shape[1] - 1)
        floors = np.full(len(table.mode), np.inf)
        np.minimum.at(floors, leads, scores[np.arange(len(beams)), last_needed])
        is_kept = (scores >= floors[leads, None]) & (np.arange(scores.shape[1]) < wanted[:, None])
        rows, columns = is_kept.nonzero()
        scores, searches = scores[is_kept], leads[rows]
        order = np.lexsort((-scores, searches))
        starts = searches.searchsorted(leads)
        return _Ranking(starts, beams[rows[order]], columns[order], scores[order])

    def _has_event(self, best: _Survivors) -> Bools:
        """For each beam, whether its search's group must choose."""
        table, beams = self._slots, best.beams
        is_event = table.num_tokens[beams] + 1 >= table.notify_at[beams]
        is_stop = map(frozenset.__contains__, table.stop_tokens[beams], best.tokens.tolist())
        is_event[list(compress(count(), is_stop))] = True
        leads = table.lead_beam[beams]
        has_event: Bools = np.bincount(leads, is_event)[leads] > 0
        return has_event

    def _ask_group(self, slot: int, ranking: _Ranking, start: int) -> list[_Survivors]:
        """The survivors of this beam's search, unless it has ended."""
        table = self._slots
        group: SequenceGroup = table.groups[slot]
        chosen, wants_next = group.on_candidates(self._candidates(ranking, start, group))
        if not chosen:
            return []
        beams = group.running_slots()
        table.lead_beam[beams], table.beam_count[beams] = beams[0], len(beams)
        table.notify_at[beams] = 0 if wants_next else group.lead.max_computed + 1
        parents = ints(*[candidate.beam.slot for candidate in chosen])
        tokens = ints(*[candidate.sample.token for candidate in chosen])
        scores = np.array([candidate.score for candidate in chosen])
        return [_Survivors(parents, tokens, scores, np.arange(len(beams)), beams)]

    def _candidates(
        self, ranking: _Ranking, start: int, group: SequenceGroup
    ) -> Iterator[BeamCandidate]:
        """One search's, from the best on. Each is made only when it is read."""
        table = self._slots
        for index in range(start, len(ranking.slots)):
            slot, column = ranking.slots.item(index), ranking.columns.item(index)
            if table.groups[slot] is not group:
                return
            if (alternatives := table.requests[slot].params.logprobs) is None:
                sample = Sample(self._tokens.item(slot, column))
            else:
                result, row = table.candidate_logprobs[slot]
                sample = result.sample(row, alternatives, column)
            rank, score = table.beam_rank.item(slot), ranking.scores.item(index)
            yield BeamCandidate(table.sequences[slot], rank, sample, score)

    def _continue_with(self, survivors: _Survivors) -> None:
        """One child of a beam keeps its slot. Each other child takes over a beam that has none."""
        table, parents = self._slots, survivors.parents
        children = np.arange(len(parents))
        child_in_slot = np.full(len(table.mode), -1)
        child_in_slot[parents] = children
        others = (child_in_slot[parents] != children).nonzero()[0]
        slots = parents.copy()
        # Both are in the order of the searches, and each search has as many of one as of the other.
        slots[others] = survivors.beams[child_in_slot[survivors.beams] < 0]
        if len(others):
            self._follow(table.sequences[slots[others]], table.sequences[parents[others]])
        deque(map(list.append, table.tokens[slots], survivors.tokens.tolist()), maxlen=0)
        table.num_tokens[slots] = table.length[slots] = table.num_tokens[slots] + 1
        table.last_token[slots] = survivors.tokens
        table.beam_score[slots], table.beam_rank[slots] = survivors.scores, survivors.ranks

    def _follow(self, beams: Objects, parents: Objects) -> None:
        common_blocks = list(map(Sequence.follow, beams, parents, repeat(self._cache.block_size)))
        tables, parent_tables = ([beam.tables[TARGET] for beam in own] for own in (beams, parents))
        self._cache.follow(tables, parent_tables, ints(*common_blocks))
