"""One pass over the waiting queue, which starts groups, or the fetches of their KV."""

from collections.abc import Callable
from enum import Enum, auto

from workers.core.scheduler.adapter_slots import AdapterSlots
from workers.core.scheduler.admission import Admission
from workers.core.scheduler.group import KVSource, SequenceGroup
from workers.core.scheduler.plan import Plan
from workers.core.scheduler.waiting import WaitingQueue

# No group is prefetched for behind this many ready ones, or its blocks could be evicted unused.
LOOKAHEAD = 2
MAX_ADMISSIONS = 128  # in one pass, so that a burst of requests does not stall the streams
MAX_PASSED_WHEN_FULL = MAX_ADMISSIONS + LOOKAHEAD  # in search of groups to prefetch for


class _Verdict(Enum):
    """What the pass has done with one group."""

    TAKEN = auto()  # it has started, or its source has it
    PASSED = auto()  # it goes on waiting, and later ones may overtake it
    BLOCKS_QUEUE = auto()  # it lacks room


class QueueScan:
    """Takes waiting groups in their order.

    Nothing overtakes a group that lacks room, or a large request could wait for ever. Only the base
    model's groups overtake one whose LoRA adapter lacks a slot. So the adapters in use gain no more
    groups, and one of their slots comes free.
    """

    def __init__(
        self,
        waiting: WaitingQueue,
        admission: Admission,
        adapters: AdapterSlots,
        plan: Plan,
        start: Callable[[SequenceGroup, int, Plan], None],
    ) -> None:
        """`start` runs a group from a cache hit of so many tokens, and plans its first chunk."""
        self._waiting, self._admission, self._adapters = waiting, admission, adapters
        self._plan, self._start = plan, start
        self._ready = 0  # groups that were passed only because the step is full
        self._may_hand_off = True  # until one cannot, since hand-offs must keep their order
        self._awaits_adapter_slot = False

    def run(self, ahead_of: SequenceGroup | None = None) -> None:
        """With `ahead_of`, it takes only the groups that go before that one's prompt."""
        waiting, index, taken = self._waiting, 0, 0
        waiting.reorder()
        with self._admission.burst():
            while index < len(waiting) and taken < MAX_ADMISSIONS:
                group = waiting[index]
                if ahead_of and not (group.is_resuming or waiting.overtakes(group, ahead_of)):
                    return
                self._may_hand_off = self._may_hand_off and self._has_sequence_for_transfer(group)
                if self._is_step_full and not self._may_fetch_more(passed=index):
                    return
                match self._visit(group):
                    case _Verdict.TAKEN:
                        taken += 1
                    case _Verdict.PASSED:
                        index += 1
                    case _Verdict.BLOCKS_QUEUE:
                        return
                if self._awaits_adapter_slot:
                    index = waiting.next_of_base_model(index)

    @property
    def _is_step_full(self) -> bool:
        return self._plan.is_full or self._admission.sequences_left <= 0

    def _may_fetch_more(self, passed: int) -> bool:
        may_prefetch = self._ready < LOOKAHEAD and passed < MAX_PASSED_WHEN_FULL
        return self._may_hand_off or may_prefetch

    def _has_sequence_for_transfer(self, group: SequenceGroup) -> bool:
        admission, left = self._admission, self._admission.sequences_left
        # The first test is the quick one, and implies the second.
        return len(admission.pending_transfers) < left or (
            len(self._waiting.ahead_of(group, admission.pending_transfers)) < left
        )

    def _visit(self, group: SequenceGroup) -> _Verdict:
        if group.adapter and not self._adapters.has_room_for(group.adapter):
            self._awaits_adapter_slot = True
            return _Verdict.PASSED
        if group.source:
            verdict = self._fetch(group, group.source)
            # A source that has nothing to give clears itself, and the group then starts here.
            if verdict is not _Verdict.PASSED or group.source:
                return verdict
        return self._start_here(group)

    def _fetch(self, group: SequenceGroup, source: KVSource) -> _Verdict:
        admission, is_handoff = self._admission, not source.only_prefetches
        has_turn = self._may_hand_off if is_handoff else self._ready < LOOKAHEAD
        if source.is_waiting(group) or not has_turn:
            return _Verdict.PASSED
        if admission.is_still_refused(group):
            return _Verdict.BLOCKS_QUEUE
        demand = admission.estimated_demand(group) if is_handoff else admission.demand(group)
        if admission.lacks_room(group, demand):
            return _Verdict.BLOCKS_QUEUE
        if source.fetch(group):
            self._waiting.discard(group)
            return _Verdict.TAKEN
        if is_handoff:
            self._may_hand_off = False
        return _Verdict.PASSED

    def _start_here(self, group: SequenceGroup) -> _Verdict:
        admission = self._admission
        if self._is_step_full:
            self._ready += 1
            return _Verdict.PASSED
        if admission.is_still_refused(group):
            return _Verdict.BLOCKS_QUEUE
        hit = admission.hit(group)
        if admission.prefix_is_being_computed(group, hit):
            return _Verdict.PASSED
        if admission.lacks_room(group, admission.demand(group, hit)):
            return _Verdict.BLOCKS_QUEUE
        self._waiting.discard(group)
        self._start(group, hit, self._plan)
        return _Verdict.TAKEN
