"""What all drafters share: when to draft, how far, and the count of how it went."""

from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from workers.core.cache.block_table import BlockTable
from workers.core.drafts.acceptance import Acceptance
from workers.core.scheduler.draft_scheduler import DraftScheduler
from workers.core.scheduler.group import SequenceGroup
from workers.core.scheduler.plan import Plan
from workers.core.scheduler.scheduler import Scheduler
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.step import Chunk, SampleRequest
from workers.core.scheduler.tree import Tree
from workers.protocol.capacity import TARGET, SpeculativeConfig


class Proposal(NamedTuple):
    tree: Tree
    tokens: list[int]  # empty if the device makes them


@dataclass(slots=True)
class _Record:
    acceptance: Acceptance = field(default_factory=Acceptance)
    last_row: int = 0


class SpeculativeScheduler(DraftScheduler):
    """As it stands, it asks the device for a chain, and so serves heads that keep no KV."""

    is_active = True

    def __init__(self, scheduler: Scheduler, settings: SpeculativeConfig) -> None:
        self._scheduler = scheduler
        self._settings = settings
        # Drafts take at most half a step, so that prompts still get through.
        self._rows = min(settings.rows, scheduler.capacity.batch_tokens[TARGET] // 2)
        # From a table's first draw on: that token never waits for drafts, and fills the slot.
        self._records: WeakKeyDictionary[BlockTable, _Record] = WeakKeyDictionary()

    def propose(self, plan: Plan, sequence: Sequence, depth: int, nodes: int) -> Proposal | None:
        """A tree within these limits. It may be asked only to learn whether there would be one."""
        return Proposal(Tree.chain(depth), [])

    def plan(
        self, plan: Plan, group: SequenceGroup, sequence: Sequence, chunk: Chunk | None
    ) -> bool:
        table, known = sequence.tables[TARGET], len(sequence.tokens)
        if table.scheduled > known:
            return False  # its drafts are being verified, and going on would split the batch
        nodes = min(self._rows // max(1, plan.sequences) - 1, sequence.most_computed - known)
        if nodes < 1 or not chunk or not isinstance(draw := chunk.reading, SampleRequest):
            return True
        if not (record := self._records.get(table)) or (draw.guide and not draw.guide.is_quick):
            return True
        nodes = min(nodes, plan.spare(table, chunk))
        depth = min(nodes, self._settings.tokens, record.acceptance.worthwhile_depth)
        if depth < 1 or not (proposal := self.propose(plan, sequence, depth, nodes)):
            return True
        if sequence.steps_in_flight:
            return False  # drafts start from the token that is being drawn
        plan.extend(table, chunk, len(proposal.tree), proposal.tokens, proposal.tree)
        draw.drafts, draw.previous_row = proposal.tree, record.last_row
        return True

    def on_drawn(self, sequence: Sequence, drafts: Tree, accepted: list[int]) -> None:
        table = sequence.tables[TARGET]
        record = self._records.get(table) or self._records.setdefault(table, _Record())
        record.acceptance.add(max(drafts.depths, default=0), len(accepted))
        record.last_row = accepted[-1] + 1 if accepted else 0
        self.draft_tokens += len(drafts)
        self.accepted_tokens += len(accepted)
