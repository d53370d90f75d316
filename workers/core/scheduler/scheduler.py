"""Continuous batching. There is no prefill or decode phase: computed tokens catch up with known."""

from bisect import insort
from collections import deque
from itertools import count
from operator import attrgetter

from kvtransfer.blocks import Footprint
from kvtransfer.layout import PoolId
from kvtransfer.transport import Clock
from workers.core.cache.block_table import BlockTable
from workers.core.cache.pool import BlockPool
from workers.core.scheduler.group import Backlog, KVSource, QueuePosition, SequenceGroup
from workers.core.scheduler.plan import Plan
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.step import Chunk, SampleRequest, Step, StepResult, TopKRequest
from workers.core.scheduler.streams import Stream
from workers.protocol.capacity import TARGET, Capacity

MAX_STEPS_IN_FLIGHT = 2
# None is warmed behind this many that are ready, or its blocks could be evicted before its turn.
LOOKAHEAD = 2
_queue_position = attrgetter("queue_position")


class Scheduler:
    def __init__(self, capacity: Capacity, clock: Clock = float) -> None:
        self.clock = clock
        self.capacity = capacity
        self.pools = {id: BlockPool(id, blocks) for id, blocks in capacity.blocks.items()}
        self.waiting: list[SequenceGroup] = []  # both by priority, and then in order of arrival
        self.running: list[SequenceGroup] = []
        self.own_source: KVSource | None = None  # needs no peer, so it serves any group
        self._in_flight: deque[Plan] = deque()
        windows = (pool.spec.window for pool in self.pools if pool.model == TARGET)
        self._edges = frozenset({0, *((w - 1) % capacity.block_size for w in windows if w)})
        self._free_slots: list[int] = []
        self._new_slot = count().__next__
        self._arrivals = count()
        self.prefilled_tokens = 0
        self.streamed_tokens = 0  # that went straight to their outputs
        self.preemptions = 0

    @property
    def only_streams(self) -> bool:
        """Whether there are steps in flight, and they have nothing else."""
        return bool(self._in_flight) and not any(plan.work for plan in self._in_flight)

    def next_queue_position(self, priority: int = 0) -> QueuePosition:
        return QueuePosition(priority, next(self._arrivals))

    def add(self, group: SequenceGroup) -> None:
        source = group.source
        group.expected_work = group.work_from(source.reach(group) if source else self.hit(group))
        insort(self.waiting, group, key=_queue_position)

    def start(self, group: SequenceGroup, tables: dict[str, BlockTable]) -> None:
        """Run a group from the KV in `tables`."""
        group.lead.tables = tables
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
        for sequence in [s for s in group.sequences if s.finished and not s.steps_in_flight]:
            self._release(sequence)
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
        while (plan := self._plan_running()) is None:
            if self._in_flight:
                return None  # it may free blocks, and may still write to those of any victim
            self._preempt(self.running[-1])
        self._admit(plan)
        if not (plan.work or plan.streams.chunks):
            return None
        self._in_flight.append(plan)
        return self._launch(plan)

    def apply(self, result: StepResult) -> list[Chunk]:
        """Take the result of the oldest step in flight, and return the target's chunks."""
        plan = self._in_flight.popleft()
        computed = list(plan.streams.chunks)
        ended = plan.streams.apply(result[: len(computed)])
        self.streamed_tokens += len(computed) - len(ended)
        for group in ended:
            self.reap(group)
        results = iter(result[len(computed) :])
        for group, sequence, chunks in plan.work:
            sequence.steps_in_flight -= 1
            own_result = None
            if chunk := chunks.get(TARGET):
                computed.append(chunk)
                own_result = next(results) if chunk.reading else None
                end, is_drawn = (
                    chunk.end - chunk.drafts,
                    isinstance(chunk.reading, SampleRequest | TopKRequest),
                )
                decoded = is_drawn and end > sequence.prompt_tokens
                self.prefilled_tokens += end - chunk.start - decoded
            if not sequence.finished:
                group.apply(sequence, chunks, own_result)
            if sequence.finished:
                self.reap(group)
        return computed

    def new_table(self, model: str = TARGET) -> BlockTable:
        pools = (pool for pool in self.pools.values() if pool.id.model == model)
        return BlockTable(model, pools, self.capacity.block_size)

    def demand(self, group: SequenceGroup, hit: int | None = None) -> dict[PoolId, int]:
        """The available blocks of the target's that a waiting group would use up."""
        hit = self.hit(group) if hit is None else hit
        return self.blocks_needed(TARGET, group.footprint(), group.lead.hashes, hit)

    def blocks_needed(
        self, model: str, footprint: Footprint, hashes: list[bytes], hit: int
    ) -> dict[PoolId, int]:
        pools = (pool for pool in self.pools if pool.model == model)
        needed = {pool: self.capacity.peak_blocks(footprint, pool) for pool in pools}
        # A window soon moves off the blocks that it shares, so only full attention saves any.
        for pool in (self.pools[id] for id in needed if id.spec.needs_whole_prefix):
            blocks = map(pool.by_hash.get, hashes[: hit // self.capacity.block_size])
            needed[pool.id] -= sum(block is not None and pool.in_use(block) for block in blocks)
        return needed

    def has_room(self, demand: dict[PoolId, int]) -> bool:
        """Whether one model's blocks can go, and leave its sequences room to catch up and step."""
        model = next(iter(demand)).model
        spare = {pool: self.pools[pool].available - blocks for pool, blocks in demand.items()}
        groups = [group for group in self.running if model in group.lead.tables]
        for group in groups:
            for pool in spare if not group.streams and group.backlog(model) else ():
                tables = (s.tables[model] for s in group.sequences if model in s.tables)
                held = sum(table.held_blocks(pool) for table in tables)
                spare[pool] -= max(0, self.capacity.peak_blocks(group.footprint(), pool) - held)
        return min(spare.values()) >= sum(len(group.sequences) for group in groups)

    def hit(self, group: SequenceGroup) -> int:
        """The cached tokens that a waiting group would start from."""
        hashes = group.lead.current_hashes(self.capacity.block_size)
        return self.new_table().find_hit(hashes, group.reusable_tokens)

    def backlog(self) -> list[Backlog]:
        """What is still to be computed here of each prompt."""
        started = [group for group in self.running if not group.streams and group.backlog()]
        return [
            *(group.expected_work for group in self.waiting),
            *(group.work_from(group.lead.tables[TARGET].computed) for group in started),
        ]

    def _plan_running(self) -> Plan | None:
        decoding, prompts, sequences = list[SequenceGroup](), list[SequenceGroup](), 0
        for group in self.running:
            sequences += len(group.sequences)
            (decoding if group.streams or not group.backlog() else prompts).append(group)
        plan = Plan(self.capacity, sequences, len(prompts) + len(self.waiting), self._edges)
        streams: list[Stream] = []  # planned together, but never ahead of an earlier group
        # Prompts go last, so that a long one never leaves the others without budget.
        for group in decoding + prompts:
            if group.streams:
                streams += group.streams
                continue
            if (streams and not plan.add_streams(streams)) or not self._plan(group, plan):
                return None
            streams = []
        return plan if plan.add_streams(streams) else None

    def _plan(self, group: SequenceGroup, plan: Plan) -> bool:
        planned = group.plan(plan)
        if group.sequences and group.lead.finished:  # it only waited for a draft table, now gone
            self.reap(group)
        return planned

    def _launch(self, plan: Plan) -> Step:
        plan.streams.launch()
        step: Step = {TARGET: list(plan.streams.chunks)} if plan.streams.chunks else {}
        for _, sequence, chunks in plan.work:
            sequence.steps_in_flight += 1
            for model, chunk in chunks.items():
                step.setdefault(model, []).append(chunk)
                sequence.tables[model].scheduled = chunk.end
                if isinstance(draw := chunk.reading, SampleRequest):
                    if sequence.slot is None:
                        free = self._free_slots
                        sequence.slot = free.pop() if free else self._new_slot()
                    draw.slot, sequence.latest_draw = sequence.slot, draw.position
        return step

    def _release(self, sequence: Sequence) -> None:
        sequence.release()
        if sequence.slot is not None:
            self._free_slots.append(sequence.slot)
            sequence.slot = None

    def _preempt(self, group: SequenceGroup) -> None:
        self.preemptions += 1
        self.running.remove(group)
        for sequence in group.sequences:
            self._release(sequence)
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
            if source and not (next_in_line >= LOOKAHEAD if source.only_prefetches else peers_busy):
                if not self.has_room(self.demand(group)):
                    return
                if source.fetch(group):
                    self.waiting.remove(group)
                    continue
                peers_busy |= not source.only_prefetches
            if group.source or plan.full:
                next_in_line += not group.source
                continue
            if self._prefix_is_on_its_way(group, hit := self.hit(group)):
                continue
            if not self.has_room(self.demand(group, hit)):
                return
            self.waiting.remove(group)
            self._start_from_cache(group, hit)
            has_blocks = self._plan(group, plan)
            assert has_blocks

    def _start_from_cache(self, group: SequenceGroup, hit: int) -> None:
        tables = {TARGET: self.new_table()}
        tables[TARGET].acquire_prefix(group.lead.hashes, hit)
        group.draft_scheduler.attach(group, tables, may_lower=True)
        group.note_hit(tables[TARGET].computed)
        self.start(group, tables)

    def _prefix_is_on_its_way(self, group: SequenceGroup, hit: int) -> bool:
        """Whether another prefill is computing the next block that this one lacks."""
        size = self.capacity.block_size
        block = hit // size
        if (block + 1) * size > group.reusable_tokens:
            return False
        return any(
            other.lead.hashes[block : block + 1] == [group.lead.hashes[block]]
            and other.lead.tables[TARGET].computed // size <= block
            and (other.backlog() or other.lead.steps_in_flight)  # or it may wait for its grammar
            for other in self.running
        )
