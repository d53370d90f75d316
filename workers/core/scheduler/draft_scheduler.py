"""The scheduler's side of speculation."""

from typing import TYPE_CHECKING

from workers.core.cache.block_table import BlockTable
from workers.core.scheduler.plan import Plan
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.step import Chunk
from workers.core.scheduler.tree import Tree

if TYPE_CHECKING:
    from workers.core.scheduler.group import SequenceGroup


class DraftScheduler:
    """Adds drafts to a sequence's chunks, and owns its draft table. This one drafts nothing."""

    is_active = False
    draft_tokens = 0
    accepted_tokens = 0

    def has_room(self, group: "SequenceGroup") -> bool:
        """Whether a group that is about to start could have a draft table."""
        return False

    def hashes(self, sequence: Sequence) -> list[bytes]:
        """Of the blocks of its draft table."""
        return sequence.hashes

    def attach(
        self, group: "SequenceGroup", tables: dict[str, BlockTable], may_lower: bool
    ) -> None:
        """Perhaps add a draft table, from the cache. The target's may be moved back to meet it."""

    def plan(
        self, plan: Plan, group: "SequenceGroup", sequence: Sequence, chunk: Chunk | None
    ) -> bool:
        """Follow the target's chunk, if there is one. False waits for the steps in flight."""
        return True

    def on_drawn(self, sequence: Sequence, drafts: Tree, accepted: list[int]) -> None:
        """`accepted` are nodes of the tree."""

    def apply(self, sequence: Sequence, chunk: Chunk) -> None:
        """The draft's chunk has run, and the target's table is up to date."""
