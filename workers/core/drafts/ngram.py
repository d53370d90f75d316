"""Drafts by look-up: what followed the last times that the sequence ended as it does now.

Only `PIECES_PER_STEP` pieces are indexed in a step, so a long prompt at first gives drafts only
from its start and its end.
"""

from collections import defaultdict, deque
from itertools import islice
from weakref import WeakKeyDictionary

import numpy as np

from workers.core.arrays import Bools, Ints
from workers.core.drafts.ngram_index import Match, NgramIndex, SequenceNgrams, whole_pieces
from workers.core.drafts.proposing import ProposingScheduler
from workers.core.scheduler.draft_tree import DraftTree
from workers.core.scheduler.group import SequenceGroup
from workers.core.scheduler.plan import Chunks, Plan
from workers.core.scheduler.scheduler import Scheduler
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.step_builder import StepWork
from workers.core.scheduler.tree import ROOT
from workers.protocol.capacity import SpeculativeConfig

EVEN_MATCH = 4  # tokens, which are taken to go on alike half the time
MATCHES_PER_BRANCH = 2
IDLE_LOOKUPS = 4  # in a step, for the sequences whose last ones gave no drafts
PIECES_PER_STEP = 4  # that are indexed, over all sequences


def continuations(
    tokens: list[int], matches: list[Match], nodes: int, branches: int, most_depth: int
) -> DraftTree:
    """What followed these matches, merged by common prefix. Where they disagree, it branches."""
    tree = DraftTree()
    level = [(ROOT, matches)]
    for depth in range(min(nodes, most_depth)):
        next_level = []
        for parent, agreeing in level:
            by_token = defaultdict[int, list[Match]](list)
            for match in agreeing:
                # A match near the end is a loop, which goes round again.
                by_token[tokens[match.end + depth % (len(tokens) - match.end)]].append(match)
            total = _weight(agreeing)
            for token, own in islice(by_token.items(), branches):
                matched = own[0].length + depth
                confidence = _weight(own) / total * matched / (matched + EVEN_MATCH)
                next_level.append((tree.add(parent, token, confidence), own))
        level = next_level
    tree.offered = tree.ranked(range(len(tree)))[:nodes]
    return tree


def _weight(matches: list[Match]) -> int:
    """A short match is often chance, so it counts for little beside a long one."""
    return sum(match.length**2 for match in matches)


class NgramDraftScheduler(ProposingScheduler):
    """Makes its drafts on the host, with no model."""

    def __init__(self, scheduler: Scheduler, config: SpeculativeConfig) -> None:
        super().__init__(scheduler, config)
        self._prompts: WeakKeyDictionary[SequenceGroup, NgramIndex] = WeakKeyDictionary()
        self._histories: WeakKeyDictionary[Sequence, SequenceNgrams] = WeakKeyDictionary()
        self._matches: dict[int, list[Match]] = {}  # by slot, for the step being planned
        self._behind = deque[int]()  # the slots that wait to have a piece indexed
        self._pieces_left = PIECES_PER_STEP
        self._planning_s = 0.0  # since the last step

    def add_drafts(self, plan: Plan, decodes: Chunks) -> None:
        """With a token in flight, matches only tell whether it is worth waiting for that."""
        began_s = self._scheduler.clock()
        # Most steps find none, and are then spared everything else.
        self._matches = self._look_up(decodes.slots)
        if self._matches:
            super().add_drafts(plan, decodes)
        self._planning_s += self._scheduler.clock() - began_s

    def known_trees(self, slots: Ints, most: Ints) -> dict[int, DraftTree]:
        table, config, trees = self._slots, self._config, {}
        for slot, nodes in zip(slots.tolist(), most.tolist(), strict=True):
            if matches := self._matches.get(slot):
                tree = continuations(
                    table.tokens[slot], matches, nodes, config.branches, config.depth
                )
                self.policy.on_tree(table.sequences[slot], tree)
                trees[slot] = tree
        return trees

    def _look_up(self, slots: Ints) -> dict[int, list[Match]]:
        table, branches, found = self._slots, self._config.branches, {}
        if 2 * len(table) > self._rows:
            return {}
        is_chosen = self.can_draft(slots)
        if self._config.is_adaptive and len(slots) > IDLE_LOOKUPS:
            is_chosen &= self._is_due(slots) & self.policy.allows_drafts()
        histories = {slot: self._history(slot) for slot in slots[is_chosen].tolist()}
        for slot, history in histories.items():
            if history.is_behind(table.tokens[slot]) and slot not in self._behind:
                self._behind.append(slot)
        self._catch_up()
        wanted = 1 if branches == 1 else MATCHES_PER_BRANCH * branches
        for slot, history in histories.items():
            if matches := history.matches(table.tokens[slot], wanted):
                found[slot] = matches
        return found

    def _catch_up(self) -> None:
        """Spend the step's budget on the sequences that are behind, a piece for each in turn."""
        while self._behind and self._pieces_left:
            slot = self._behind.popleft()
            sequence = self._slots.sequences[slot]  # it may have ended, or be another by now
            history = self._histories.get(sequence) if sequence else None
            if history and history.is_behind(sequence.tokens):
                history.add_piece(sequence.tokens)
                self._pieces_left -= 1
                self._behind.append(slot)

    def on_step(self, work: StepWork, seconds: float) -> None:
        # A step's duration leaves out its planning, which for a large batch is much of the cost.
        super().on_step(work, seconds + self._planning_s)
        self._planning_s, self._pieces_left = 0.0, PIECES_PER_STEP

    def _is_due(self, slots: Ints) -> Bools:
        """Those that have just had drafts, and the others in turn."""
        table = self._slots
        has_drafted = table.num_tokens[slots] - table.drafted_at[slots] <= self._config.tokens + 1
        period = -(-len(slots) // IDLE_LOOKUPS)
        has_turn: Bools = (np.arange(len(slots)) + table.steps_applied) % period == 0
        return has_drafted | has_turn

    def _history(self, slot: int) -> SequenceNgrams:
        sequence, group = self._slots.sequences[slot], self._slots.groups[slot]
        if sequence not in self._histories:
            if group not in self._prompts:  # its choices share one
                self._prompts[group] = NgramIndex(0, whole_pieces(sequence.prompt_tokens))
            most_tokens = sequence.max_computed + 1
            self._histories[sequence] = SequenceNgrams(self._prompts[group], most_tokens)
        return self._histories[sequence]
