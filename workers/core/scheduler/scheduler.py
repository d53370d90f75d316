"""Continuous batching. There is no prefill or decode phase: computed tokens catch up with known."""

from bisect import insort
from collections import deque
from collections.abc import Callable
from itertools import count, groupby
from operator import attrgetter

import numpy as np

from kvtransfer.layout import PoolId
from kvtransfer.transport import Clock
from workers.core.arrays import Ints, ints
from workers.core.cache.block_table import BlockTable
from workers.core.cache.eviction import EvictionPolicy
from workers.core.cache.manager import KVCacheManager
from workers.core.cache.pool import BlockPool
from workers.core.scheduler.draft_scheduler import DraftScheduler
from workers.core.scheduler.group import Backlog, KVSource, QueuePosition, SequenceGroup
from workers.core.scheduler.output_processor import OutputProcessor, SendTokens
from workers.core.scheduler.plan import Chunks, NeedsResults, OutOfBlocks, Plan
from workers.core.scheduler.slots import NO_LOGITS, NO_TABLE, OWN_CHUNKS, SlotTable
from workers.core.scheduler.step import Step, StepResult
from workers.core.scheduler.step_builder import StepBuilder, StepInFlight, StepWork
from workers.protocol.capacity import TARGET, Capacity

MAX_STEPS_IN_FLIGHT = 2
# No group is prefetched for behind this many ready ones, or its blocks could be evicted unused.
PREFETCH_LOOKAHEAD = 2
_queue_position = attrgetter("queue_position")


class Scheduler:
    """Admits, chunks and preempts a worker's sequence groups.

    A step is three calls: `schedule`, the model runner's `launch`, and `apply`.
    """

    def __init__(
        self,
        capacity: Capacity,
        clock: Clock,
        send_tokens: SendTokens,
        new_eviction: Callable[[], EvictionPolicy] | None = None,
    ) -> None:
        self.clock = clock
        self.capacity = capacity
        self.pools = {
            id: BlockPool(id, blocks, new_eviction() if new_eviction else None)
            for id, blocks in capacity.blocks.items()
        }
        self.caches = {
            model: KVCacheManager(
                (pool for pool in self.pools.values() if pool.id.model == model),
                capacity.block_size,
                tokens,
            )
            for model, tokens in capacity.batch_tokens.items()
        }
        self.slots = SlotTable(list(self.caches))
        self.drafts = DraftScheduler()
        self.waiting: list[SequenceGroup] = []  # both by priority, and then in order of arrival
        self.running: list[SequenceGroup] = []
        self.own_source: KVSource | None = None  # needs no peer, so it serves any group
        self.prefilled_tokens = 0
        self.preemptions = 0
        self._builder = StepBuilder(self.slots, self.caches, capacity.sequences)
        self._outputs = OutputProcessor(self.slots, self.caches, send_tokens)
        self._in_flight: deque[StepInFlight] = deque()
        self._arrivals = count()
        self._order, self._order_version = ints(), 0
        self._all_decode_at = -1  # the slots' version when no running group had a prompt left
        # The group that last lacked room, with the slots' version and the available blocks then.
        self._blocked: tuple[SequenceGroup, int, list[int]] | None = None

    @property
    def streamed_tokens(self) -> int:
        """The sampled tokens that went to a report without passing through their group."""
        return self._outputs.streamed_tokens

    @property
    def only_decodes(self) -> bool:
        """Whether there are steps in flight, and none of them computes a prompt."""
        return bool(self._in_flight) and not any(step.has_prompts for step in self._in_flight)

    def next_queue_position(self, priority: int = 0) -> QueuePosition:
        return QueuePosition(priority, next(self._arrivals))

    def add(self, group: SequenceGroup) -> None:
        source = group.source
        head_start = source.expected_tokens(group) if source else self.hit(group)
        group.expected_work = group.work_from(head_start)
        insort(self.waiting, group, key=_queue_position)
        self._blocked = None

    def start(self, group: SequenceGroup, tables: dict[str, BlockTable]) -> None:
        """Run a group from the KV in `tables`."""
        group.lead.start(self.slots, group, tables)
        if group.began_s is None:
            group.began_s = self.clock()
        tables[TARGET].seen_tokens = group.seen_tokens
        insort(self.running, group, key=_queue_position)
        group.on_start()
        for table in tables.values():
            table.slide()
        self.reap(group)

    def reap(self, group: SequenceGroup) -> None:
        """Drop the group's finished sequences, each once no step in flight uses its blocks."""
        for sequence in [s for s in group.sequences if s.finished and not s.in_flight]:
            sequence.release()
            group.sequences.remove(sequence)
        if not group.sequences:
            for queue in self.running, self.waiting:
                if group in queue:
                    queue.remove(group)
            if group.source:
                group.source.abandon(group)

    def schedule(self) -> Step | None:
        """The next step, or None if there is none until something else happens."""
        assert len(self._in_flight) < MAX_STEPS_IN_FLIGHT
        if self._in_flight and self._in_flight[-1].step.drafts:
            return None  # going on without the sequences that it verifies would split the batch
        while True:
            plan = Plan(self.capacity, self.slots, self.caches)
            try:
                self._plan_running(plan)
                self._admit(plan)
                self.drafts.add_own_chunks(plan, self._running_slots())
                break
            except NeedsResults:
                return None
            except OutOfBlocks as shortage:
                if self._in_flight:
                    return None  # it may free blocks, and may still write to those of any victim
                self._free_blocks(shortage)
        if plan.is_empty:
            return None
        self._in_flight.append(flight := self._builder.build(plan, self.drafts.input_shift))
        return flight.step

    def apply(self, result: StepResult) -> StepWork:
        """Take the result of the oldest step in flight, and return how large that step was."""
        flight = self._in_flight.popleft()
        self._outputs.apply(flight, result, self.drafts)
        self.prefilled_tokens += flight.prefilled_tokens
        for group in {self.slots.groups[slot]: None for slot in self.slots.finished}:
            self.reap(group)
        return flight.work

    def hit(self, group: SequenceGroup) -> int:
        """The cached tokens that a waiting group would start from."""
        hashes = group.lead.current_hashes(self.capacity.block_size)
        return self.caches[TARGET].find_hit(hashes, group.reusable_tokens)

    def demand(self, group: SequenceGroup, hit: int | None = None) -> dict[PoolId, int]:
        """The available blocks of the target's that a waiting group would use up."""
        hit = self.hit(group) if hit is None else hit
        return self.caches[TARGET].blocks_needed(group.footprint(), group.lead.hashes, hit)

    def has_room(self, demand: dict[PoolId, int]) -> bool:
        """Whether one model's blocks can go, and leave its sequences room to catch up and step."""
        model = next(iter(demand)).model
        spare = {pool: self.pools[pool].available - blocks for pool, blocks in demand.items()}
        for group in self._prefilling(model):
            tables = [s.tables[model] for s in group.sequences if model in s.tables]
            for pool in spare:
                held = sum(table.held_blocks(pool) for table in tables)
                spare[pool] -= max(0, self.capacity.peak_blocks(group.footprint(), pool) - held)
        sequences = int(np.count_nonzero(self.slots.table_rows[model] != NO_TABLE))
        return min(spare.values()) >= sequences

    def backlog(self) -> Backlog:
        """What is still to be computed here of all prompts."""
        tokens = pairs = 0
        for group in self.waiting:
            tokens += group.expected_work.tokens
            pairs += group.expected_work.pairs
        for group in self._prefilling(TARGET):
            work = group.work_from(group.lead.tables[TARGET].computed)
            tokens, pairs = tokens + work.tokens, pairs + work.pairs
        return Backlog(tokens, pairs)

    def _running_slots(self) -> Ints:
        """The slots of the unfinished sequences, in their groups' order."""
        if self._order_version != self.slots.version:
            running = [s.slot for group in self.running for s in group.sequences if not s.finished]
            self._order, self._order_version = np.array(running, np.int64), self.slots.version
        return self._order

    def _prefilling(self, model: str) -> list[SequenceGroup]:
        """The running groups that have more to compute in this model than one next token."""
        table, slots = self.slots, self._running_slots()
        if model == TARGET and self._all_decode_at == table.version:
            return []
        rows = table.table_rows[model][slots]
        if model != TARGET:
            slots, rows = slots[rows != NO_TABLE], rows[rows != NO_TABLE]
        is_behind = table.num_tokens[slots] - self.caches[model].storage.computed[rows] > 1
        if len(slots) and table.view(slots).common_mode in (None, OWN_CHUNKS):
            is_behind |= table.mode[slots] == OWN_CHUNKS
        if not np.count_nonzero(is_behind):
            if model == TARGET:
                self._all_decode_at = table.version
            return []
        return list(dict.fromkeys(table.groups[slots[is_behind]]))

    def _next_chunks(self, plan: Plan, slots: Ints) -> Chunks:
        """What each of these sequences would compute next, were there no budget."""
        table = self.slots
        goals = np.minimum(table.length[slots], table.max_computed[slots])
        if table.guided:
            for index, slot in enumerate(slots.tolist()):
                if slot in table.guided and self._waits_for_mask(slot):
                    goals[index] = min(goals[index], table.num_tokens[slot] - 1)
        return plan.up_to(TARGET, slots, goals)

    def _waits_for_mask(self, slot: int) -> bool:
        """Whether a slow grammar keeps a sequence from sampling. Its prompt is still computed."""
        table, guide = self.slots, self.slots.requests[slot].guide
        if guide.is_quick:
            return False
        if guide.error:
            table.groups[slot].on_grammar_error(guide.error)
        return bool(table.length[slot] > table.num_tokens[slot]) or not guide.prepare()

    def _plan_running(self, plan: Plan) -> None:
        """Prompts go last, so that a long one never starves the decoding sequences."""
        table, wanted = self.slots, self._next_chunks(plan, self._running_slots())
        sizes, plan.waiting_prompts = wanted.ends - wanted.starts, len(self.waiting)
        if np.count_nonzero(sizes == 1) == len(sizes):
            self.drafts.add_drafts(plan, plan.add(TARGET, wanted, tokens=len(sizes)))
            return
        # A decoding sequence has several tokens to compute after it accepts a side branch.
        is_decoding = (sizes == 1) | (sizes > 1) & (table.last_node[wanted.slots] >= 0)
        self.drafts.add_drafts(plan, plan.add(TARGET, wanted.take(is_decoding)))
        prompts = wanted.take((sizes > 1) & ~is_decoding | (table.mode[wanted.slots] == OWN_CHUNKS))
        if len(prompts.slots):
            plan.waiting_prompts += len(prompts.slots)
            self._plan_prompts(plan, prompts)

    def _plan_prompts(self, plan: Plan, wanted: Chunks) -> None:
        plan.has_prompts = True
        is_own = self.slots.mode[wanted.slots] == OWN_CHUNKS
        for plans_own_chunks, run in groupby(range(len(is_own)), is_own.item):
            chunks = wanted.take(ints(*run))
            if plans_own_chunks:
                for group in self.slots.groups[chunks.slots]:
                    group.plan_chunk(plan)
            else:
                plan.add(TARGET, chunks.where(chunks.ends > chunks.starts))

    def _free_blocks(self, shortage: OutOfBlocks) -> None:
        """Preempt the last group. If the draft's cache is short, go on without drafts."""
        if shortage.model == TARGET:
            self._preempt(self.running[-1])
            return
        sequence, group = self.slots.sequences[shortage.slot], self.slots.groups[shortage.slot]
        sequence.drop_draft_table()
        if sequence.mode == NO_LOGITS:
            group.on_progress(sequence)
            self.reap(group)

    def _preempt(self, group: SequenceGroup) -> None:
        self.preemptions += 1
        self.running.remove(group)
        for sequence in group.sequences:
            sequence.release()
        group.on_preempt()
        group.source = self.own_source
        if not group.finished:
            self.add(group)
        self.reap(group)

    def _admit(self, plan: Plan) -> None:
        """Nothing overtakes a group that lacks room, or a large request could wait for ever."""
        peers_busy, next_in_line = False, 0
        for group in list(self.waiting):
            source = group.source
            must_wait = source and source.only_prefetches and next_in_line >= PREFETCH_LOOKAHEAD
            if source and not must_wait and (source.only_prefetches or not peers_busy):
                if self._is_still_blocked(group, plan) or self._lacks_room(group, None):
                    return
                if source.fetch(group):
                    self.waiting.remove(group)
                    continue
                peers_busy |= not source.only_prefetches
            if group.source or plan.is_full:
                next_in_line += not group.source
                continue
            if self._is_still_blocked(group, plan):
                return
            if self._prefix_is_being_computed(group, hit := self.hit(group)):
                continue
            if self._lacks_room(group, hit):
                return
            self.waiting.remove(group)
            self._start_from_cache(group, hit, plan)

    def _lacks_room(self, group: SequenceGroup, hit: int | None) -> bool:
        if self.has_room(self.demand(group, hit)):
            return False
        if not self._prefilling(TARGET):
            available = [pool.available for pool in self.caches[TARGET].pools]
            self._blocked = group, self.slots.version, available
        return True

    def _is_still_blocked(self, group: SequenceGroup, plan: Plan) -> bool:
        """Whether only decoding has gone on since it lacked room. If so, skip its look-up."""
        if not self._blocked or self._blocked[:2] != (group, self.slots.version):
            return False
        pools = zip(self.caches[TARGET].pools, self._blocked[2], strict=True)
        return bool(self._in_flight or not plan.is_empty) and all(
            pool.available <= before for pool, before in pools
        )

    def _start_from_cache(self, group: SequenceGroup, hit: int, plan: Plan) -> None:
        tables = {TARGET: self.caches[TARGET].acquire_prefix(group.lead.hashes, hit)}
        if group.uses_drafts:
            self.drafts.attach(group, tables, may_lower=True)
        group.note_hit(tables[TARGET].computed)
        self.start(group, tables)
        slots = ints(*(sequence.slot for sequence in group.sequences if not sequence.finished))
        try:
            self._plan_prompts(plan, self._next_chunks(plan, slots))
        except OutOfBlocks as shortage:
            raise AssertionError("a group was admitted without room") from shortage

    def _prefix_is_being_computed(self, group: SequenceGroup, hit: int) -> bool:
        """Whether another prefill is computing the next block that this one lacks."""
        size = self.capacity.block_size
        block = hit // size
        if (block + 1) * size > group.reusable_tokens:
            return False
        slots = self._running_slots()
        computed = self.caches[TARGET].storage.computed[self.slots.table_rows[TARGET][slots]]
        has_block = self.slots.num_tokens[slots] >= (block + 1) * size
        return any(
            other.hashes[block : block + 1] == [group.lead.hashes[block]]
            # With only its last token left and no step in flight, it may be waiting for a grammar.
            and (len(other.tokens) - other.tables[TARGET].computed > 1 or other.in_flight)
            for other in self.slots.sequences[slots[has_block & (computed // size <= block)]]
        )
