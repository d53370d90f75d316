"""Chooses the beams that go on after a step, for all searches at once."""

from collections import deque
from collections.abc import Iterator
from itertools import compress, count, repeat
from typing import NamedTuple

import numpy as np

from workers.core.arrays import Bools, Floats, Ints, Objects, ints
from workers.core.cache.manager import KVCacheManager
from workers.core.scheduler.beam_choice import BeamCandidate, SampleChain
from workers.core.scheduler.group import SequenceGroup
from workers.core.scheduler.sampling import SampleBatch
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.slots import SlotTable
from workers.core.scheduler.step import SampleResult
from workers.protocol.capacity import TARGET

# Relative slack, so that NumPy's power never misses an end that the group's arithmetic would see.
ROUNDING = 1e-9


class _Ranking(NamedTuple):
    """The candidates of some searches, search by search, and in each the best first."""

    starts: Ints  # for each beam, where its search's candidates start
    slots: Ints  # of the beam that each continues
    columns: Ints  # its place among that beam's candidates
    tokens: Ints
    scores: Floats  # of the whole output


class _Survivors(NamedTuple):
    """The next beams of some searches, search by search, and in each the best first."""

    positions: Ints  # in the `_Ranking`
    parents: Ints  # the slot of the beam that each continues, or of a new fork of that
    ranks: Ints
    beams: Ints  # the slots of the same searches, which are as many

    def where(self, mask: Bools) -> "_Survivors":
        return _Survivors._make(column[mask] for column in self)


class BeamSelector:
    """Goes on with the best candidates of each search, as many as it has beams.

    A group is called only for an event: to fork, to end an output, or to end the search.
    A search's beams may run in several steps, and then wait for the last of them.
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
        survivors = _Survivors(best, ranking.slots[best], ranks, beams)
        if (has_event := self._has_event(beams, ranking.tokens[best], ranking.scores[best])).any():
            parts = [survivors.where(~has_event)]
            for index in (has_event & (ranks == 0)).nonzero()[0].tolist():
                parts += self._ask_group(beams.item(index), ranking, ranking.starts.item(index))
            survivors = _Survivors(*map(np.concatenate, zip(*parts, strict=True)))
        self._continue_with(survivors, ranking)

    def _store(self, rows: SampleBatch, result: SampleResult) -> None:
        assert result.scores is not None
        table, columns = self._slots, result.tokens.shape[1]
        more = len(table.mode) - len(self._tokens), max(0, columns - self._tokens.shape[1])
        if any(more):
            padding = [(0, size) for size in more]
            self._tokens = np.pad(self._tokens, padding)
            self._scores = np.pad(self._scores, padding)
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
        # A beam wants `n` candidates, and one more for each stop token. Up to this column, then,
        # the beams have `n` between them that do not stop. Lower scores need no sorting.
        last_needed = np.minimum(wanted - table.beam_count[beams], scores.shape[1] - 1)
        floors = np.full(len(table.mode), np.inf)
        np.minimum.at(floors, leads, scores[np.arange(len(beams)), last_needed])
        is_kept = (scores >= floors[leads, None]) & (np.arange(scores.shape[1]) < wanted[:, None])
        rows, columns = is_kept.nonzero()
        scores, searches = scores[is_kept], leads[rows]
        order = np.lexsort((-scores, searches))
        slots, columns = beams[rows[order]], columns[order]
        tokens = self._tokens[slots, columns]
        return _Ranking(searches.searchsorted(leads), slots, columns, tokens, scores[order])

    def _has_event(self, beams: Ints, tokens: Ints, scores: Floats) -> Bools:
        """For each beam, whether its search's group must choose, given these best candidates."""
        table, lengths = self._slots, self._slots.num_tokens[beams] + 1
        scores = scores / (lengths - table.prompt_tokens[beams]) ** table.length_penalty[beams]
        is_beaten = scores - ROUNDING * np.abs(scores) <= table.score_to_beat[beams]
        is_event = (lengths >= table.notify_at[beams]) | (is_beaten & (table.beam_rank[beams] == 0))
        is_stop = map(frozenset.__contains__, table.stop_tokens[beams], tokens.tolist())
        is_event[list(compress(count(), is_stop))] = True
        leads = table.lead_beam[beams]
        has_event: Bools = np.bincount(leads, is_event)[leads] > 0
        return has_event

    def _ask_group(self, slot: int, ranking: _Ranking, start: int) -> list[_Survivors]:
        """The survivors of this beam's search, unless it has ended."""
        table = self._slots
        group: SequenceGroup = table.groups[slot]
        choice = group.on_candidates(self._candidates(ranking, start, group))
        if not choice.survivors:
            return []
        beams = group.running_slots()
        table.lead_beam[beams], table.beam_count[beams] = beams[0], len(beams)
        table.notify_at[beams] = group.lead.max_computed + 1 if choice.has_all_beams else 0
        table.length_penalty[beams] = choice.length_penalty
        table.score_to_beat[beams] = choice.score_to_beat
        positions = ints(*[survivor.position for survivor in choice.survivors])
        parents = ints(*[survivor.beam.slot for survivor in choice.survivors])
        return [_Survivors(positions, parents, np.arange(len(beams)), beams)]

    def _candidates(
        self, ranking: _Ranking, start: int, group: SequenceGroup
    ) -> Iterator[BeamCandidate]:
        """One search's candidates, from the best on. Each is made only when it is read."""
        table = self._slots
        for position in range(start, len(ranking.slots)):
            slot = ranking.slots.item(position)
            if table.groups[slot] is not group:
                return
            token, score = ranking.tokens.item(position), ranking.scores.item(position)
            logprobs = self._logprobs_with(slot, ranking.columns.item(position))
            yield BeamCandidate(table.sequences[slot], token, score, logprobs, position)

    def _logprobs_with(self, slot: int, column: int) -> SampleChain | None:
        """The logprobs of a beam's output and one of its candidates, if its request wants any."""
        table = self._slots
        if (alternatives := table.requests[slot].params.logprobs) is None:
            return None
        result, row = table.candidate_logprobs[slot]
        return SampleChain(table.beam_logprobs[slot], result.sample(row, alternatives, column))

    def _continue_with(self, survivors: _Survivors, ranking: _Ranking) -> None:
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
        positions = survivors.positions
        tokens = ranking.tokens[positions]
        deque(map(list.append, table.tokens[slots], tokens.tolist()), maxlen=0)
        table.num_tokens[slots] = table.length[slots] = table.num_tokens[slots] + 1
        table.last_token[slots] = tokens
        table.beam_score[slots], table.beam_rank[slots] = ranking.scores[positions], survivors.ranks
        if (has_logprobs := table.params["logprobs"][slots] >= 0).any():
            own = positions[has_logprobs]
            chains = map(
                self._logprobs_with, ranking.slots[own].tolist(), ranking.columns[own].tolist()
            )
            # All are made before any slot's is replaced, since a parent's serves several children.
            table.beam_logprobs[slots[has_logprobs]] = np.fromiter(chains, object)

    def _follow(self, beams: Objects, parents: Objects) -> None:
        common_blocks = list(map(Sequence.follow, beams, parents, repeat(self._cache.block_size)))
        tables, parent_tables = ([beam.tables[TARGET] for beam in own] for own in (beams, parents))
        self._cache.follow(tables, parent_tables, ints(*common_blocks))
