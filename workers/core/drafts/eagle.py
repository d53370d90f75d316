"""Scheduling for an EAGLE-3 head, or a multi-token prediction layer, as the draft."""

from collections import Counter

import numpy as np

from workers.core.arrays import Ints, within_budget
from workers.core.cache.block_table import BlockTable
from workers.core.drafts.with_kv import KVDraftScheduler
from workers.core.scheduler.group import SequenceGroup
from workers.core.scheduler.plan import Plan
from workers.core.scheduler.scheduler import Scheduler
from workers.core.scheduler.sequence import Sequence
from workers.protocol.capacity import DRAFT, TARGET, SpeculativeConfig

MISSES_REMEMBERED = 4096


class EagleDraftScheduler(KVDraftScheduler):
    """The head's KV at a position comes from the target's state there and the next token.

    So its table keeps exact step with the target's, and a block's hash covers one token more.
    """

    input_shift = 1

    def __init__(self, scheduler: Scheduler, config: SpeculativeConfig) -> None:
        super().__init__(scheduler, config)
        self._misses = Counter[bytes]()  # by the first block that only the target had

    def hashes(self, sequence: Sequence) -> list[bytes]:
        size, own = self._cache.block_size, sequence.draft_hashes
        targets = super().hashes(sequence)
        for block in range(len(own), (len(sequence.tokens) - 1) // size):
            own.append(targets[block] + sequence.tokens[(block + 1) * size].to_bytes(4))
        return own

    def attach(self, group: SequenceGroup, tables: dict[str, BlockTable], may_lower: bool) -> None:
        if not self.should_attach(group):
            return
        target_cache, target = self._scheduler.caches[TARGET], tables[TARGET]
        own, targets = self.hashes(group.lead), group.lead.hashes
        hit = target.computed
        while (both := target_cache.find_hit(targets, self._cache.find_hit(own, hit))) < hit:
            hit = both
        if hit < target.computed:
            if not self._should_lower(group, hit, target.computed, may_lower):
                return
            target.release()
            tables[TARGET] = target_cache.acquire_prefix(targets, hit)
        tables[DRAFT] = self._cache.acquire_prefix(own, hit)

    def fit_own_cache(self, plan: Plan, slots: Ints, counts: Ints) -> Ints:
        chosen = counts.nonzero()[0]
        lengths = self._slots.length[slots[chosen]]
        chunks = plan.up_to(DRAFT, slots[chosen], lengths + counts[chosen])
        fitted = np.zeros_like(counts)
        fitted[chosen] = np.maximum(plan.grow_spare(DRAFT, chunks, chunks.ends, 0) - lengths, 0)
        return fitted

    def fit_search(self, plan: Plan, slots: Ints, counts: Ints) -> Ints:
        firsts = self._slots.length[slots] - 1
        chunks = plan.up_to(DRAFT, slots, firsts + counts)
        sizes = within_budget(chunks.ends - chunks.starts, plan.tokens_left(DRAFT))
        ends = plan.grow_spare(DRAFT, chunks, chunks.starts + sizes, 0)
        plan.add(DRAFT, chunks._replace(ends=ends).where(ends > firsts))
        fitted: Ints = np.maximum(ends - firsts, 0)
        return fitted

    def add_own_chunks(self, plan: Plan, running: Ints) -> None:
        self.review_tables(running)
        if self._has_any_table and (target := plan.chunks(TARGET)):
            target = target.where(self._has_table(target.slots))
            added = plan.add(DRAFT, plan.up_to(DRAFT, target.slots, target.ends))
            assert np.array_equal(added.ends, target.ends)  # the two budgets are equal
            if len(added.slots):
                plan.draft_passes += 1  # the pass behind the target's

    def _should_lower(self, group: SequenceGroup, hit: int, computed: int, may_lower: bool) -> bool:
        """Whether the target should compute again from `hit`, so that the head can keep step."""
        scheduler, own = self._scheduler, group.lead.draft_hashes
        block = hit // self._cache.block_size
        if block == len(own):
            return False  # it lacks only the partial block of a hand-off, which no cache has
        # Drafts are worth one more step to a request. Those that go without save theirs up.
        if len(self._misses) >= MISSES_REMEMBERED:
            self._misses.clear()
        self._misses[own[block]] += 1
        is_cheap = (
            computed - hit <= self._misses[own[block]] * scheduler.capacity.batch_tokens[TARGET]
        )
        if not (
            may_lower
            and is_cheap
            and scheduler.admission.has_room(scheduler.admission.demand(group, hit))
        ):
            return False
        del self._misses[own[block]]
        return True
