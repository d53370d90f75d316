"""Whose groups are preempted so that another tenant's can start."""

from collections import Counter
from typing import NamedTuple

from kvtransfer.layout import PoolId
from workers.core.scheduler.admission import Admission
from workers.core.scheduler.fair_shares import FairShares
from workers.core.scheduler.group import SequenceGroup
from workers.core.scheduler.running import RunningGroups
from workers.protocol.capacity import TARGET

# A search reads the candidates' block tables. One that fails is repeated only so often that it
# reads this many tokens' blocks for each step, on average.
SEARCHED_TOKENS_PER_STEP = 65_536


class _FailedSearch(NamedTuple):
    """The last group for which no victims were found."""

    group: SequenceGroup
    version: int  # of the slot table. Decoding changes neither that nor the answer.
    retry_step: int


class Displacement:
    """Finds the fewest victims that would let a waiting group in, if fair shares allow as many."""

    def __init__(self, shares: FairShares, admission: Admission, running: RunningGroups) -> None:
        self._shares, self._admission, self._running = shares, admission, running
        self._failed: _FailedSearch | None = None

    def victims_for(self, group: SequenceGroup) -> list[SequenceGroup]:
        """Empty if it has room already, or would have none even so."""
        if not self._shares.has_rivals or self._has_just_failed(group):
            return []
        candidates = self._shares.displaceable(group, self._running)
        if not (victims := self._fewest(group, candidates)):
            slots = self._running.slots
            tokens = sum(len(s.tokens) for other in candidates for s in other.sequences)
            retry_step = slots.steps_applied + tokens // SEARCHED_TOKENS_PER_STEP
            self._failed = _FailedSearch(group, slots.version, retry_step)
        return victims

    def _has_just_failed(self, group: SequenceGroup) -> bool:
        failed, slots = self._failed, self._running.slots
        if not failed or failed.group is not group:
            return False
        return failed.version == slots.version or slots.steps_applied < failed.retry_step

    def _fewest(self, group: SequenceGroup, candidates: list[SequenceGroup]) -> list[SequenceGroup]:
        if not candidates:
            return []
        admission, freed_sequences = self._admission, 0
        demand = Counter[PoolId](admission.demand(group))
        for count, victim in enumerate([*candidates, None]):
            if admission.sequences_left + freed_sequences > 0 and admission.has_room(demand):
                return candidates[:count]
            for sequence in victim.sequences if victim else ():
                freed_sequences += not sequence.finished
                # A prefix that others share stays held, so preempting its users may free nothing.
                demand.subtract(sequence.tables[TARGET].unshared_blocks())
        return []
