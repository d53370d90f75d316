"""Admission: the rules for when a waiting group has room to start."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from kvtransfer.layout import PoolId
from workers.core.cache.manager import KVCacheManager
from workers.core.scheduler.group import SequenceGroup
from workers.core.scheduler.running import RunningGroups
from workers.core.scheduler.slots import NO_TABLE
from workers.protocol.capacity import TARGET, Capacity


class _Refusal(NamedTuple):
    """The state in which a group last lacked room."""

    group: SequenceGroup
    version: int  # of the slot table
    available: list[int]  # in each of the target's pools


class _Estimate(NamedTuple):
    """The demand of the group that last waited to ask for a hand-off."""

    group: SequenceGroup
    version: int  # of the slot table
    demand: dict[PoolId, int]


class Admission:
    """Says whether running groups leave enough blocks and sequences for another."""

    def __init__(
        self, capacity: Capacity, caches: dict[str, KVCacheManager], running: RunningGroups
    ) -> None:
        # The groups that will run when their KV has come.
        self.pending_transfers: Collection[SequenceGroup] = ()
        self._capacity, self._caches, self._running = capacity, caches, running
        self._pools = {pool.id: pool for cache in caches.values() for pool in cache.pools}
        self._refusal: _Refusal | None = None
        self._estimate: _Estimate | None = None
        self._reserved: dict[str, Counter[PoolId]] | None = None  # by model, within `burst`

    @property
    def sequences_left(self) -> int:
        """How many more may run. A fork can take it below zero."""
        return self._capacity.sequences - self._running.sequences

    def hit(self, group: SequenceGroup) -> int:
        """The cached tokens that a waiting group would start from."""
        hashes = group.lead.current_hashes(self._capacity.block_size)
        return self._caches[TARGET].find_hit(hashes, group.reusable_tokens)

    def demand(self, group: SequenceGroup, hit: int | None = None) -> dict[PoolId, int]:
        """The available blocks of the target's that a waiting group would use up."""
        hit = self.hit(group) if hit is None else hit
        return self._caches[TARGET].blocks_needed(group.footprint(), group.lead.hashes, hit)

    def estimated_demand(self, group: SequenceGroup) -> dict[PoolId, int]:
        """`demand`, with no new look-up while only decoding goes on.

        That suffices to ask for a hand-off, whose blocks are reserved only when it is offered.
        """
        last, version = self._estimate, self._running.slots.version
        is_current = last and (last.group, last.version) == (group, version)
        if last and is_current and not self._running.prefilling(TARGET):
            return last.demand
        self._estimate = _Estimate(group, version, self.demand(group))
        return self._estimate.demand

    def has_room(self, demand: dict[PoolId, int]) -> bool:
        """Whether one model's blocks can go, and leave its sequences room to catch up and step."""
        model = next(iter(demand)).model
        reserved, rows = self._reserved_blocks(model), self._running.slots.table_rows[model]
        tables = int(np.count_nonzero(rows != NO_TABLE))
        for pool, blocks in demand.items():
            to_step = 0 if pool.spec.holds_states else tables
            if self._pools[pool].available - reserved[pool] - blocks < to_step:
                return False
        return True

    def lacks_room(self, group: SequenceGroup, demand: dict[PoolId, int]) -> bool:
        """As `has_room` for a waiting group, but a refusal is kept for `is_still_refused`."""
        if self.has_room(demand):
            return False
        if not self._running.prefilling(TARGET):
            available = [pool.available for pool in self._caches[TARGET].pools]
            self._refusal = _Refusal(group, self._running.slots.version, available)
        return True

    def is_still_refused(self, group: SequenceGroup) -> bool:
        """Whether only decoding has gone on since it lacked room. If so, skip its look-up."""
        refusal = self._refusal
        if not refusal or (refusal.group, refusal.version) != (group, self._running.slots.version):
            return False
        pools = zip(self._caches[TARGET].pools, refusal.available, strict=True)
        return bool(self._running.sequences) and all(p.available <= before for p, before in pools)

    def prefix_is_being_computed(self, group: SequenceGroup, hit: int) -> bool:
        """Whether another prefill is computing the next block that this one lacks."""
        size, table, cache = self._capacity.block_size, self._running.slots, self._caches[TARGET]
        if cache.states:
            if self._checkpoint_is_coming(group, hit):
                return True
            # Once the KV shows how much they share, this one leaves a checkpoint there.
            hit = cache.paged.find_hit(group.lead.hashes, group.reusable_tokens)
        block = hit // size
        if (block + 1) * size > group.reusable_tokens:
            return False
        slots = self._running.in_order()
        computed = cache.storage.computed[table.table_rows[TARGET][slots]]
        has_block = table.num_tokens[slots] >= (block + 1) * size
        return any(
            other.hashes[block : block + 1] == [group.lead.hashes[block]]
            # With only its last token left and no step in flight, it may be waiting for a grammar.
            and (len(other.tokens) - other.tables[TARGET].computed > 1 or other.in_flight)
            for other in table.sequences[slots[has_block & (computed // size <= block)]]
        )

    @contextmanager
    def burst(self) -> Iterator[None]:
        """Count the running groups' needs once. Within it, call `on_admitted` for each new one."""
        self._reserved = {}
        try:
            yield
        finally:
            self._reserved = None

    def on_admitted(self, group: SequenceGroup) -> None:
        for model, reserved in (self._reserved or {}).items():
            if self._running.is_prefilling(group, model):
                reserved.update(self._blocks_to_come(group, model))

    def _checkpoint_is_coming(self, group: SequenceGroup, hit: int) -> bool:
        """Whether another prefill is going to cache a state that would lengthen this one's hit."""
        for other in self._running.prefilling(TARGET):
            for position in other.lead.tables[TARGET].coming_checkpoints:
                block = position // self._capacity.block_size - 1
                is_gain = hit < position <= group.reusable_tokens
                if is_gain and other.lead.hashes[block] == group.lead.hashes[block]:
                    return True
        return False

    def _reserved_blocks(self, model: str) -> Counter[PoolId]:
        """The blocks that running groups have yet to take for their prompts."""
        if self._reserved is not None and model in self._reserved:
            return self._reserved[model]
        reserved = Counter[PoolId]()
        for group in self._running.prefilling(model):
            reserved.update(self._blocks_to_come(group, model))
        if self._reserved is not None:
            self._reserved[model] = reserved
        return reserved

    def _blocks_to_come(self, group: SequenceGroup, model: str) -> dict[PoolId, int]:
        tables = [s.tables[model] for s in group.sequences if model in s.tables]
        footprint, blocks = group.footprint(), {}
        for pool in self._caches[model].pools:
            held = sum(table.held_blocks(pool.id) for table in tables)
            blocks[pool.id] = max(0, self._capacity.peak_blocks(footprint, pool.id) - held)
        return blocks
