"""The queue of groups that have yet to start."""

from bisect import insort
from collections import Counter
from collections.abc import Collection
from operator import attrgetter

from kvtransfer.tenant import Tenant
from workers.core.scheduler.fair_shares import Claim, FairShares
from workers.core.scheduler.group import Backlog, SequenceGroup

_POSITION = attrgetter("queue_position")


class WaitingQueue:
    """Tenants take turns by their shares. One tenant's groups go by priority, then by arrival."""

    def __init__(self, shares: FairShares) -> None:
        self.backlog = Backlog(0, 0)  # what they are all expected to compute here
        self._shares = shares
        self._groups: list[SequenceGroup] = []  # by position
        self._order: list[SequenceGroup] | None = None  # in its place, while that is unfair
        self._ordered_at: int | None = None  # the clock of the shares; None if a group has come
        self._work: dict[SequenceGroup, Backlog] = {}
        self._claims: dict[SequenceGroup, Claim] = {}
        self._classes = Counter[tuple[Tenant, int]]()  # of the groups: tenant and priority
        self._of_base_model = 0
        self._first: SequenceGroup | None = None
        self._promoted_at = 0

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, index: int) -> SequenceGroup:
        """In the order of the last `reorder`."""
        return (self._order or self._groups)[index]

    @property
    def has_first(self) -> bool:
        """Whether the group of the last `put_first` still waits."""
        return self._first is not None

    def next_of_base_model(self, index: int) -> int:
        """The first place from `index` on whose group has no adapter, or the queue's length."""
        groups = self._order or self._groups
        if not self._of_base_model:
            return len(groups)
        return next((i for i in range(index, len(groups)) if not groups[i].adapter), len(groups))

    def add(self, group: SequenceGroup, work: Backlog, cost: int) -> None:
        """`work` is what it will compute here, and `cost` what its tenant will be charged."""
        self._shares.note(group.tenant)
        self._insert(group)
        self._work[group], self._claims[group] = Backlog(0, 0), Claim(cost, self._shares.clock)
        self.expect(group, work)
        self._order = self._ordered_at = None

    def expect(self, group: SequenceGroup, work: Backlog) -> None:
        """Change what a waiting group is expected to compute."""
        total, old = self.backlog, self._work[group]
        self.backlog = Backlog(
            total.tokens + work.tokens - old.tokens, total.pairs + work.pairs - old.pairs
        )
        self._work[group] = work

    def discard(self, group: SequenceGroup) -> None:
        if group in self._work:
            self.expect(group, Backlog(0, 0))
            del self._work[group], self._claims[group]
            self._remove(group)
            if self._order:
                self._order.remove(group)
            if group is self._first:
                self._first = None

    def put_first(self, group: SequenceGroup) -> None:
        """Keep a group at the head until it leaves, since room has been made for it."""
        self._first, self._ordered_at = group, None

    def overtakes(self, group: SequenceGroup, other: SequenceGroup) -> bool:
        """Whether a waiting group should go before one whose prompt has begun."""
        cost = self._claims[group].tokens
        return group is self._first or self._shares.overtakes(group, cost, other)

    def ahead_of(
        self, group: SequenceGroup, others: Collection[SequenceGroup]
    ) -> Collection[SequenceGroup]:
        """Those of `others`, whose prompts have begun, that a waiting group does not overtake."""
        if not self._shares.has_rivals:
            return others
        return [other for other in others if not self.overtakes(group, other)]

    def reorder(self) -> None:
        if len(self._classes) <= 1 and not self._first:
            self._order = None
        elif self._ordered_at != self._shares.clock:
            self._promote_the_oldest()
            self._order = self._shares.in_turn(self._groups, self._claims)
            self._ordered_at = self._shares.clock
            # A stream in mid-answer has had its turn already.
            self._order.sort(key=lambda group: (group is not self._first, not group.is_resuming))

    def _promote_the_oldest(self) -> None:
        """Once in each half-life, give its tenant's best priority to a group that has waited one.

        So no priority starves. If all such groups were promoted, an overload would undo priorities.
        """
        due = self._shares.clock - self._shares.half_life
        if self._promoted_at > due:
            return
        best: dict[Tenant, int] = {}
        passed_over = []
        for group in self._groups:
            priority = group.queue_position.priority
            is_behind = priority > best.setdefault(group.tenant, priority)
            if is_behind and self._claims[group].since <= due:
                passed_over.append(group)
        if passed_over:
            oldest = min(passed_over, key=attrgetter("queue_position.arrival"))
            self._remove(oldest)
            oldest.queue_position = oldest.queue_position._replace(priority=best[oldest.tenant])
            self._insert(oldest)
            self._promoted_at = self._shares.clock

    def _insert(self, group: SequenceGroup) -> None:
        insort(self._groups, group, key=_POSITION)
        self._of_base_model += not group.adapter
        self._classes[group.tenant, group.queue_position.priority] += 1

    def _remove(self, group: SequenceGroup) -> None:
        self._groups.remove(group)
        self._of_base_model -= not group.adapter
        self._classes[own := (group.tenant, group.queue_position.priority)] -= 1
        if not self._classes[own]:
            del self._classes[own]
