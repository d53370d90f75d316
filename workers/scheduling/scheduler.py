"""Continuous batching. There is no prefill or decode phase: computed tokens catch up with known."""

from bisect import insort
from collections import deque
from itertools import count
from operator import attrgetter

from kvtransfer.layout import PoolId
from workers.cache.capacity import TARGET, Capacity
from workers.cache.pool import BlockPool
from workers.cache.table import BlockTable
from workers.scheduling.group import Group, KVSource
from workers.scheduling.plan import Plan
from workers.scheduling.step import Chunk, Step, StepResult

MAX_STEPS_IN_FLIGHT = 2
# None is warmed behind this many that are ready, or its blocks could be evicted before its turn.
LOOKAHEAD = 2
_arrival = attrgetter("arrival")


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.pools = {id: BlockPool(id, blocks) for id, blocks in capacity.blocks.items()}
        self.waiting: list[Group] = []  # both in order of arrival
        self.running: list[Group] = []
        self.own_source: KVSource | None = None  # needs no peer, so it serves any group
        self._in_flight: deque[Plan] = deque()
        self.next_arrival = count().__next__
        self.prefilled_tokens = 0
        self.preemptions = 0

    def add(self, group: Group) -> None:
        source = group.source
        group.head_start = source.reach(group) if source else self.hits(group)[TARGET]
        insort(self.waiting, group, key=_arrival)

    def start(self, group: Group, tables: dict[str, BlockTable]) -> None:
        """Run a group from the KV in `tables`."""
        group.lead.tables = tables
        tables[TARGET].seen_tokens = group.seen_tokens
        insort(self.running, group, key=_arrival)
        group.on_start()
        for table in tables.values():
            table.slide()
        self.reap(group)

    def reap(self, group: Group) -> None:
        """Drop the group's finished sequences, each once no step in flight uses its blocks."""
        for sequence in [s for s in group.sequences if s.finished and not s.chunks_in_flight]:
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
        while (plan := self._plan_running()) is None:
            if self._in_flight:
                return None  # it may free blocks, and may still write to those of any victim
            self._preempt(self.running[-1])
        self._admit(plan)
        if not plan.work:
            return None
        self._in_flight.append(plan)
        return plan.launch()

    def apply(self, result: StepResult) -> list[Chunk]:
        """Take the result of the oldest step in flight, and return its chunks."""
        plan = self._in_flight.popleft()
        draws = iter(result)
        for (group, sequence, table, end), chunk in zip(plan.work, plan.chunks, strict=True):
            sequence.chunks_in_flight -= 1
            samples = next(draws) if chunk.draw else None
            if table.model == TARGET:
                decoded = samples is not None and end > sequence.prompt_tokens
                self.prefilled_tokens += end - chunk.start - decoded
            if not sequence.finished:
                # If the step before gave several tokens, this draw is for a position now known.
                if samples and end == len(sequence.tokens):
                    group.accept(sequence, samples)
                table.commit(end, sequence.current_hashes(table.block_size))
                group.on_progress(sequence)
                table.slide()
            if sequence.finished:
                self.reap(group)
        return plan.chunks

    def new_tables(self) -> dict[str, BlockTable]:
        size, pools = self.capacity.block_size, self.pools.values()
        return {
            model: BlockTable(model, [pool for pool in pools if pool.id.model == model], size)
            for model in self.capacity.batch_tokens
        }

    def demand(self, group: Group) -> dict[PoolId, int]:
        """The available blocks that a waiting group would use up."""
        footprint = group.footprint()
        demand = {pool: self.capacity.peak_blocks(footprint, pool) for pool in self.pools}
        hashes = group.lead.current_hashes(self.capacity.block_size)
        for model, hit in self.hits(group).items():
            for pool, blocks in self.shared_blocks(model, hashes, hit).items():
                demand[pool] -= blocks
        return demand

    def shared_blocks(self, model: str, hashes: list[bytes], tokens: int) -> dict[PoolId, int]:
        """The blocks of a prefix that are in use already, and so would take no more room."""
        # A window soon moves off the blocks that it shares, so only full attention saves any.
        if (pool := self.pools.get(PoolId(model, None))) is None:
            return {}
        blocks = map(pool.by_hash.get, hashes[: tokens // self.capacity.block_size])
        return {pool.id: sum(block is not None and pool.in_use(block) for block in blocks)}

    def has_room(self, demand: dict[PoolId, int]) -> bool:
        """Whether these blocks can go and leave the running sequences room to catch up and step."""
        spare = {id: pool.available - demand[id] for id, pool in self.pools.items()}
        for group in filter(_is_prefilling, self.running):
            for pool in spare:
                held = sum(s.tables[pool.model].held_blocks(pool) for s in group.sequences)
                spare[pool] -= max(0, self.capacity.peak_blocks(group.footprint(), pool) - held)
        return min(spare.values()) >= sum(len(group.sequences) for group in self.running)

    def hits(self, group: Group) -> dict[str, int]:
        """For each model, the cached tokens that a waiting group would start from."""
        hashes = group.lead.current_hashes(self.capacity.block_size)
        limit = len(group.lead.tokens) - 1
        return {model: table.find_hit(hashes, limit) for model, table in self.new_tables().items()}

    def backlog(self) -> list[tuple[int, int]]:
        """The spans of prompts that are still to be computed here."""
        spans = [(group.head_start, len(group.lead.tokens) - 1) for group in self.waiting]
        leads = (group.lead for group in self.running if _is_prefilling(group))
        return spans + [(lead.tables[TARGET].computed, len(lead.tokens) - 1) for lead in leads]

    def _plan_running(self) -> Plan | None:
        plan = Plan(self.capacity)
        # Streams go first, so that a long prompt never leaves them without budget.
        return plan if all(map(plan.add, sorted(self.running, key=_is_prefilling))) else None

    def _preempt(self, group: Group) -> None:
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
            if source and not (next_in_line >= LOOKAHEAD if source.only_warms else peers_busy):
                if not self.has_room(self.demand(group)):
                    return
                if source.fetch(group):
                    self.waiting.remove(group)
                    continue
                peers_busy |= not source.only_warms
            if group.source or plan.full or self._prefix_is_on_its_way(group):
                next_in_line += plan.full and not group.source
                continue
            if not self.has_room(self.demand(group)):
                return
            self.waiting.remove(group)
            self._start_from_cache(group)
            has_blocks = plan.add(group)
            assert has_blocks

    def _start_from_cache(self, group: Group) -> None:
        hashes = group.lead.current_hashes(self.capacity.block_size)
        tables = self.new_tables()
        for table in tables.values():
            table.take_hit(hashes, len(group.lead.tokens) - 1)  # the last token gives the logits
        group.note_hit(tables[TARGET].computed)
        self.start(group, tables)

    def _prefix_is_on_its_way(self, group: Group) -> bool:
        """Whether another prefill is computing the next block that this one lacks."""
        size = self.capacity.block_size
        block = self.hits(group)[TARGET] // size
        if (block + 1) * size >= len(group.lead.tokens):
            return False
        return any(
            other.lead.hashes[block : block + 1] == [group.lead.hashes[block]]
            and other.lead.tables[TARGET].computed // size <= block
            for other in self.running
        )


def _is_prefilling(group: Group) -> bool:
    lead = group.lead
    return lead.tables[TARGET].computed < len(lead.tokens) - 1
