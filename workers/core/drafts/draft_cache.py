"""Drafters whose proposer has KV of its own. A sequence that finds no room there goes without."""

from collections import Counter

from workers.core.cache.block_table import BlockTable
from workers.core.drafts.speculative import Proposal, SpeculativeScheduler
from workers.core.scheduler.group import SequenceGroup
from workers.core.scheduler.plan import Plan
from workers.core.scheduler.scheduler import Scheduler
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.step import Chunk
from workers.protocol.capacity import DRAFT, TARGET, SpeculativeConfig

# While a stream drafts nothing, its draft model runs only once in this many tokens.
MAX_IDLE_LAG = 64
MISSES_REMEMBERED = 4096


class _CachingScheduler(SpeculativeScheduler):
    def has_room(self, group: SequenceGroup) -> bool:
        scheduler, lead = self._scheduler, group.lead
        if len(lead.tokens) > self._settings.context_tokens:
            return False
        hashes = self.hashes(lead)
        hit = scheduler.new_table(DRAFT).find_hit(hashes, len(lead.tokens) - 1)
        return scheduler.has_room(scheduler.blocks_needed(DRAFT, group.footprint(), hashes, hit))

    def hashes(self, sequence: Sequence) -> list[bytes]:
        return sequence.current_hashes(self._scheduler.capacity.block_size)

    def apply(self, sequence: Sequence, chunk: Chunk) -> None:
        table, end = sequence.tables[DRAFT], chunk.end
        if chunk.serves:
            end = min(end, sequence.tables[TARGET].computed)
        table.commit(end, self.hashes(sequence))
        if chunk.serves and (chunk.serves.drafts or end < chunk.end):  # or its draw was void
            table.roll_back()

    def _drop(self, group: SequenceGroup, sequence: Sequence) -> bool:
        """False until no step in flight uses its blocks."""
        if sequence.steps_in_flight:
            return False
        sequence.tables.pop(DRAFT).release()
        group.on_progress(sequence)
        return True


class DraftModelScheduler(_CachingScheduler):
    """For a second model, which has its own hit, position and budget, and catches up by itself."""

    def attach(self, group: SequenceGroup, tables: dict[str, BlockTable], may_lower: bool) -> None:
        if self.has_room(group):
            tables[DRAFT] = self._scheduler.new_table(DRAFT)
            tables[DRAFT].acquire_longest_prefix(
                self.hashes(group.lead), len(group.lead.tokens) - 1
            )

    def propose(self, plan: Plan, sequence: Sequence, depth: int, nodes: int) -> Proposal | None:
        if not (table := sequence.tables.get(DRAFT)):
            return None
        budget, context = table.scheduled + plan.room(DRAFT), self._settings.context_tokens
        # The last draft is not fed back.
        depth = min(depth, min(budget, table.reach(0), context) - len(sequence.tokens) + 1)
        return super().propose(plan, sequence, depth, nodes) if depth > 0 else None

    def plan(
        self, plan: Plan, group: SequenceGroup, sequence: Sequence, chunk: Chunk | None
    ) -> bool:
        if not super().plan(plan, group, sequence, chunk):
            return False
        if not (table := sequence.tables.get(DRAFT)):
            return True
        # Without drafts it stops a token short, since the first draft comes from that one.
        drafts, start = chunk.drafts if chunk else 0, table.scheduled
        goal = len(sequence.tokens) - 1 + drafts
        if goal > self._settings.context_tokens:
            return self._drop(group, sequence)
        patience = min(MAX_IDLE_LAG, self._scheduler.capacity.batch_tokens[DRAFT])
        if not drafts and sequence.slot is not None and goal - start < patience:
            return True
        if (end := plan.claim(table, goal)) == start:
            return True
        if not (own := plan.add(group, sequence, table, end, sequence.tokens[start:end])):
            assert not drafts
            return self._drop(group, sequence)
        own.serves = chunk if drafts else None
        return True


class EagleScheduler(_CachingScheduler):
    """For a head whose KV at a position comes from the target's state there and the next token.

    So its table keeps exact step with the target's, and a block's hash covers one token more.
    """

    def __init__(self, scheduler: Scheduler, settings: SpeculativeConfig) -> None:
        super().__init__(scheduler, settings)
        self._misses = Counter[bytes]()  # by the first block that only the target had

    def hashes(self, sequence: Sequence) -> list[bytes]:
        size, own = self._scheduler.capacity.block_size, sequence.draft_hashes
        targets = super().hashes(sequence)
        for block in range(len(own), (len(sequence.tokens) - 1) // size):
            own.append(targets[block] + sequence.tokens[(block + 1) * size].to_bytes(4))
        return own

    def attach(self, group: SequenceGroup, tables: dict[str, BlockTable], may_lower: bool) -> None:
        if not self.has_room(group):
            return
        scheduler, target, table = self._scheduler, tables[TARGET], self._scheduler.new_table(DRAFT)
        own, targets = self.hashes(group.lead), group.lead.hashes
        hit = target.computed
        while (both := target.find_hit(targets, table.find_hit(own, hit))) < hit:
            hit = both
        if hit < target.computed:
            if hit // table.block_size == len(own):
                return  # it lacks only the partial block of a hand-off, which no cache has
            # Drafts are worth one more step to a request. Those that go without save theirs up.
            if len(self._misses) >= MISSES_REMEMBERED:
                self._misses.clear()
            self._misses[missing := own[hit // table.block_size]] += 1
            affordable = self._misses[missing] * scheduler.capacity.batch_tokens[TARGET]
            is_cheap = target.computed - hit <= affordable
            demand = scheduler.blocks_needed(TARGET, group.footprint(), targets, hit)
            if not (may_lower and is_cheap and scheduler.has_room(demand)):
                return
            del self._misses[missing]
            target.release()
            target.acquire_longest_prefix(targets, hit)
        table.acquire_longest_prefix(own, hit)
        tables[DRAFT] = table

    def propose(self, plan: Plan, sequence: Sequence, depth: int, nodes: int) -> Proposal | None:
        if not (table := sequence.tables.get(DRAFT)):
            return None
        depth = min(depth, table.reach(0) - len(sequence.tokens))
        return super().propose(plan, sequence, depth, nodes) if depth > 0 else None

    def plan(
        self, plan: Plan, group: SequenceGroup, sequence: Sequence, chunk: Chunk | None
    ) -> bool:
        if not super().plan(plan, group, sequence, chunk):
            return False
        if not (chunk and (table := sequence.tables.get(DRAFT))):
            return True
        following = sequence.tokens[chunk.start + 1 : chunk.end + 1]
        if not (own := plan.add(group, sequence, table, chunk.end, following)):
            assert not chunk.drafts
            return self._drop(group, sequence)
        own.serves = chunk
        return True
