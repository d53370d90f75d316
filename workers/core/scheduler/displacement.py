"""Whose groups are preempted so that another tenant's can start."""

from collections import Counter

from kvtransfer.layout import PoolId
from workers.core.scheduler.admission import Admission
from workers.core.scheduler.fair_shares import FairShares
from workers.core.scheduler.group import SequenceGroup
from workers.core.scheduler.running import RunningGroups
from workers.protocol.capacity import TARGET


class Displacement:
    """Finds the fewest victims that would let a waiting group in, if fair shares allow as many."""

    def __init__(self, shares: FairShares, admission: Admission, running: RunningGroups) -> None:
        self._shares, self._admission, self._running = shares, admission, running
        # The last group that had none, and the slots' version then. Decoding changes nothing.
        self._hopeless: tuple[SequenceGroup, int] | None = None

    def victims_for(self, group: SequenceGroup) -> list[SequenceGroup]:
        """Empty if it has room already, or would have none even so."""
        state = group, self._running.slots.version
        if not self._shares.has_rivals or state == self._hopeless:
            return []
        if not (victims := self._fewest(group, self._shares.displaceable(group, self._running))):
            self._hopeless = state
        return victims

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
