"""Drafts by look-up: what followed the last time that the sequence ended as it does now."""

from itertools import cycle, islice
from weakref import WeakKeyDictionary

from workers.core.cache.block_table import BlockTable
from workers.core.drafts.speculative import Proposal, SpeculativeScheduler
from workers.core.scheduler.plan import Plan
from workers.core.scheduler.scheduler import Scheduler
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.tree import Tree
from workers.protocol.capacity import TARGET, SpeculativeConfig

MATCH_LENGTHS = 3, 5, 8, 16


class NgramScheduler(SpeculativeScheduler):
    def __init__(self, scheduler: Scheduler, settings: SpeculativeConfig) -> None:
        super().__init__(scheduler, settings)
        # A character for each token, so that searching runs at the speed of C and needs no index.
        self._texts: WeakKeyDictionary[BlockTable, str] = WeakKeyDictionary()

    def propose(self, plan: Plan, sequence: Sequence, depth: int, nodes: int) -> Proposal | None:
        table, tokens = sequence.tables[TARGET], sequence.tokens
        text = self._texts.get(table, "")
        self._texts[table] = text = text + "".join(map(chr, tokens[len(text) :]))
        matched, follows = 0, len(text) - 1
        for length in MATCH_LENGTHS:
            if (start := text.rfind(text[-length:], 0, follows)) < 0:
                break
            matched, follows = length, start + length
        if not matched:
            return None
        # A short match is often chance. One near the end is a loop, which goes round again.
        drafts = list(islice(cycle(tokens[follows : follows + depth]), min(depth, matched - 1)))
        return Proposal(Tree.chain(len(drafts)), drafts)
