"""Continuous batching. There is no prefill or decode phase: computed tokens catch up with known."""

from collections import deque
from collections.abc import Callable
from itertools import count, groupby

import numpy as np

from kvtransfer.clock import Clock
from kvtransfer.tenant import DEFAULT_TENANT, Tenant
from workers.core.arrays import Ints, ints
from workers.core.cache.block_table import BlockTable
from workers.core.cache.eviction import EvictionPolicy
from workers.core.cache.hot_prefixes import HotPrefixes
from workers.core.cache.manager import KVCacheManager
from workers.core.cache.pool import BlockPool
from workers.core.scheduler.adapter_slots import AdapterSlots
from workers.core.scheduler.admission import Admission
from workers.core.scheduler.displacement import Displacement
from workers.core.scheduler.draft_scheduler import DraftScheduler
from workers.core.scheduler.fair_shares import FairShares
from workers.core.scheduler.group import Backlog, KVSource, QueuePosition, SequenceGroup
from workers.core.scheduler.plan import Chunks, NeedsResults, OutOfBlocks, Plan
from workers.core.scheduler.queue_scan import QueueScan
from workers.core.scheduler.result_processor import SendTokens, StepResultProcessor
from workers.core.scheduler.running import RunningGroups
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.slots import NO_LOGITS, OWN_CHUNKS, SlotTable
from workers.core.scheduler.step import Step, StepResult
from workers.core.scheduler.step_builder import StepBuilder, StepInFlight, StepWork
from workers.core.scheduler.waiting import WaitingQueue
from workers.protocol.capacity import TARGET, Capacity

MAX_STEPS_IN_FLIGHT = 2
RESUMED_AHEAD = 1 << 62  # in arrivals, and so ahead of all that are not resumed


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
        self.adapters = AdapterSlots(capacity)
        self.slots = SlotTable(list(self.caches), self.adapters)
        self.drafts = DraftScheduler()
        self.shares = FairShares(capacity)
        self.waiting = WaitingQueue(self.shares)
        self.hot_prefixes = HotPrefixes()
        self.running = RunningGroups(self.slots, self.caches)
        self.admission = Admission(capacity, self.caches, self.running)
        self._displacement = Displacement(self.shares, self.admission, self.running)
        self.tier_source: KVSource | None = None  # restores from host memory or disk
        self.prefilled_tokens = 0
        self.preemptions = 0
        self._builder = StepBuilder(self.slots, self.caches, capacity.sequences_per_step)
        self._outputs = StepResultProcessor(self.slots, self.caches, send_tokens)
        self._in_flight: deque[StepInFlight] = deque()
        self._arrivals = count()

    @property
    def streamed_tokens(self) -> int:
        """The sampled tokens that went to a report without passing through their group."""
        return self._outputs.streamed_tokens

    @property
    def has_steps_in_flight(self) -> bool:
        return bool(self._in_flight)

    @property
    def only_decodes(self) -> bool:
        """Whether there are steps in flight, and none of them computes a prompt."""
        return bool(self._in_flight) and not any(own.work.has_prompts for own in self._in_flight)

    def next_queue_position(
        self, priority: int = 0, tenant: Tenant = DEFAULT_TENANT, is_resumed: bool = False
    ) -> QueuePosition:
        """The position of a new group. Resumed streams go first: their clients are mid-answer."""
        arrival = next(self._arrivals)
        return QueuePosition(priority, arrival - RESUMED_AHEAD if is_resumed else arrival, tenant)

    def add(self, group: SequenceGroup) -> None:
        source = group.source
        head_start = source.expected_tokens(group) if source else self.admission.hit(group)
        is_remote = source is not None and not source.only_prefetches
        cost = self.shares.prompt_cost(group, group.seen_tokens if is_remote else head_start)
        self.waiting.add(group, group.work_from(head_start), cost)

    def prefill_here(self, group: SequenceGroup) -> None:
        """Have a waiting group do without its prefill worker."""
        group.source = self.tier_source
        self.waiting.expect(group, group.work_from(self.admission.hit(group)))

    def start(self, group: SequenceGroup, tables: dict[str, BlockTable]) -> None:
        """Run a group from the KV in `tables`."""
        self.adapters.acquire(group, group.adapter)
        group.lead.start(self.slots, group, tables)
        if group.began_s is None:
            group.began_s = self.clock()
            group.on_prefill_began(None, 0.0)
        tables[TARGET].seen_tokens = group.seen_tokens
        self.shares.charge_prompt(group, group.cached_tokens)
        self.running.add(group)
        group.on_start()
        for table in tables.values():
            table.slide()
        self.reap(group)

    def reap(self, group: SequenceGroup) -> None:
        """Drop the group's finished sequences, each once no step in flight uses its blocks."""
        for sequence in [s for s in group.sequences if s.finished and not s.in_flight]:
            if sequence.tables:
                self._account_for(group, sequence)
            sequence.release()
            group.sequences.remove(sequence)
        if not group.sequences:
            self.running.discard(group)
            self.waiting.discard(group)
            self.adapters.release(group)
            if group.source:
                group.source.abandon(group)

    def schedule(self) -> Step | None:
        """The next step, or None if there is none until something else happens."""
        assert len(self._in_flight) < MAX_STEPS_IN_FLIGHT
        last = self._in_flight[-1].step if self._in_flight else None
        unverified = last and (last.drafts or last.search)
        if unverified and not self.drafts.can_follow(self.running.in_order()):
            return None  # going on without the sequences that have drafts would split the batch
        if self.waiting and not self._make_room():
            return None
        while True:
            plan = Plan(self.capacity, self.slots, self.caches, follows_drafts=bool(unverified))
            try:
                if self.drafts.plan_search(plan, self.running.in_order()):
                    break
                self._plan_running(plan)
                if self.waiting:
                    self._admit(plan)
                self.drafts.add_own_chunks(plan, self.running.in_order())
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
        shifts = self._outputs.apply(flight, result, self.drafts)
        if self._in_flight and shifts is not None:
            self._in_flight[0].shift(shifts)
        self.prefilled_tokens += flight.prefilled_tokens
        for group in {self.slots.groups[slot]: None for slot in self.slots.finished}:
            self.reap(group)
        return flight.work

    def backlog(self) -> Backlog:
        """What is still to be computed here of all prompts."""
        tokens, pairs = self.waiting.backlog
        for group in self.running.prefilling(TARGET):
            work = group.work_from(group.lead.tables[TARGET].computed)
            tokens, pairs = tokens + work.tokens, pairs + work.pairs
        return Backlog(tokens, pairs)

    def _account_for(self, group: SequenceGroup, ended: Sequence) -> None:
        self.shares.charge_answer(group, len(ended.tokens) - ended.prompt_tokens)
        if len(group.sequences) == 1:
            self.hot_prefixes.record(ended.hashes, group.cached_tokens // self.capacity.block_size)

    def _make_room(self) -> bool:
        """Preempt for the first waiting group, if it is kept out by a tenant that holds far more.

        False if that must wait for the steps in flight, which may write to the victim's blocks.
        """
        self.waiting.reorder()
        first = self.waiting[0]
        # Only once for each: if something else keeps it out, the victims take their room back.
        if self.waiting.has_first or not self.adapters.has_room_for(first.adapter):
            return True
        if not (victims := self._displacement.victims_for(first)):
            return True
        if self._in_flight:
            return False
        if first.source and not first.source.only_prefetches:
            self.prefill_here(first)  # a hand-off would take its blocks too late
        self.waiting.put_first(first)
        for victim in victims:
            self._preempt(victim)
        return True

    def _next_chunks(self, plan: Plan, slots: Ints) -> Chunks:
        """What each of these sequences would compute next, were there no budget."""
        table = self.slots
        goals = np.minimum(table.length[slots], table.max_computed[slots])
        for index, slot in table.view(slots).guided:
            if self._waits_for_mask(slot):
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
        table, wanted = self.slots, self._next_chunks(plan, self.running.in_order())
        sizes, plan.waiting_prompts = wanted.ends - wanted.starts, len(self.waiting)
        if np.count_nonzero(sizes == 1) == len(sizes):
            self.drafts.add_drafts(plan, plan.add(TARGET, wanted, tokens=len(sizes)))
            return
        # With recurrent state, a decoding sequence computes its accepted drafts again.
        is_decoding = (sizes == 1) | (sizes > 1) & (table.last_node[wanted.slots] >= 0)
        self.drafts.add_drafts(plan, plan.add(TARGET, wanted.take(is_decoding)))
        prompts = wanted.take((sizes > 1) & ~is_decoding | (table.mode[wanted.slots] == OWN_CHUNKS))
        if len(prompts.slots):
            plan.waiting_prompts += len(prompts.slots)
            if self.shares.has_rivals:
                ranks = list(map(self.shares.rank, table.groups[prompts.slots]))
                prompts = prompts.take(ints(*sorted(range(len(ranks)), key=ranks.__getitem__)))
            if self.waiting:
                self._admit(plan, ahead_of=table.groups[prompts.slots[0]])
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
        """Preempt a group. If the draft's cache is short, go on without drafts."""
        if shortage.model == TARGET:
            self._preempt(self.shares.victim(self.running))
            return
        sequence, group = self.slots.sequences[shortage.slot], self.slots.groups[shortage.slot]
        sequence.drop_draft_table()
        if sequence.mode == NO_LOGITS:
            group.on_progress(sequence)
            self.reap(group)

    def _preempt(self, group: SequenceGroup) -> None:
        self.preemptions += 1
        self.running.discard(group)
        self.adapters.release(group)
        for sequence in group.sequences:
            sequence.release()
        group.on_preempt()
        group.source = self.tier_source
        if not group.finished:
            self.add(group)
        self.reap(group)

    def _admit(self, plan: Plan, ahead_of: SequenceGroup | None = None) -> None:
        scan = QueueScan(self.waiting, self.admission, self.adapters, plan, self._start_from_cache)
        scan.run(ahead_of)

    def _start_from_cache(self, group: SequenceGroup, hit: int, plan: Plan) -> None:
        cache, lead = self.caches[TARGET], group.lead
        tables = {TARGET: cache.acquire_prefix(lead.hashes, hit)}
        if group.uses_drafts:
            self.drafts.attach(group, tables, may_lower=not group.is_resuming)
        group.note_hit(hit := tables[TARGET].computed)
        checkpoints = cache.checkpoints(lead.hashes, lead.prompt_tokens, hit, group.reusable_tokens)
        tables[TARGET].keep_checkpoints(checkpoints)
        self.start(group, tables)
        try:
            self._plan_prompts(plan, self._next_chunks(plan, group.running_slots()))
        except OutOfBlocks as shortage:
            raise AssertionError("a group was admitted without room") from shortage
        self.admission.on_admitted(group)
