"""What the draft schedulers whose model has KV of its own share."""

import numpy as np

from workers.core.arrays import Ints
from workers.core.drafts.chain import ChainDraftScheduler, Proposals
from workers.core.scheduler.group import SequenceGroup
from workers.core.scheduler.scheduler import Scheduler
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.slots import NO_TABLE
from workers.protocol.capacity import DRAFT, SpeculativeConfig


class KVDraftScheduler(ChainDraftScheduler):
    """Drafts only for sequences that have a draft table. One that finds no room goes without."""

    def __init__(self, scheduler: Scheduler, config: SpeculativeConfig) -> None:
        super().__init__(scheduler, config)
        self._cache = scheduler.caches[DRAFT]

    def has_room(self, group: SequenceGroup) -> bool:
        lead = group.lead
        if not group.uses_drafts or len(lead.tokens) > self._config.context_tokens:
            return False
        hashes = self.hashes(lead)
        hit = self._cache.find_hit(hashes, len(lead.tokens) - 1)
        return self._scheduler.admission.has_room(
            self._cache.blocks_needed(group.footprint(), hashes, hit)
        )

    def hashes(self, sequence: Sequence) -> list[bytes]:
        return sequence.current_hashes(self._cache.block_size)

    def propose(self, slots: Ints, depths: Ints, nodes: Ints) -> Proposals:
        has_table = self._slots.table_rows[DRAFT][slots] != NO_TABLE
        return Proposals(np.where(has_table, depths, 0), {}, {})
