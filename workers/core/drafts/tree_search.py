"""Grows trees of drafts a level at a time, where the drafter's own probabilities lead."""

from typing import NamedTuple

import numpy as np

from workers.core.arrays import Ints, ints
from workers.core.scheduler.batch import Batch
from workers.core.scheduler.draft_tree import DraftTree
from workers.core.scheduler.sampling import READS_HISTORY, SampleBatch
from workers.core.scheduler.step import DraftSearch, SearchLimits, Step
from workers.core.scheduler.tree import ROOT


class BestFirst:
    """One sequence's search, as in EAGLE-2. It offers the likeliest nodes of any depth."""

    def __init__(self, most_nodes: int, branches: int) -> None:
        self.tree = DraftTree()
        self.frontier = [ROOT]  # the nodes whose children the next pass finds
        self._most_nodes, self._branches = most_nodes, branches

    def on_level(self, nodes: range) -> None:
        """Choose what is offered and the next frontier, now that the tree has these new nodes."""
        tree = self.tree
        tree.offered = tree.ranked([*tree.offered, *nodes])[: self._most_nodes]
        # A child ranks below its parent, so the last node that fits could have none.
        parents = tree.offered[: self._most_nodes - 1]
        self.frontier = [node for node in parents if node in nodes][: self._branches]


class Beams(BestFirst):
    """ReDrafter's beam search. The beams grow for as long as they fit, merged by common prefix."""

    def on_level(self, nodes: range) -> None:
        tree = self.tree
        beams = tree.ranked(nodes)[: min(self._branches, self._most_nodes)]
        merged = {node for beam in beams for node in tree.path_to(beam)}
        if len(merged) <= self._most_nodes:
            tree.offered = tree.ranked(merged)
        self.frontier = beams if len(merged) < self._most_nodes else []


class SearchPass(NamedTuple):
    """One pass of the drafter, which gives each node of the frontier a state.

    States are numbered from 0 in a search, with those of the roots first.
    """

    # Where its rows go in the drafter's cache, if it has one. Then they include the frontier's
    # ancestors, since each pass lays its tree out afresh. So a search needs no more cache than a
    # chain, and no mask over earlier passes.
    batch: Batch | None
    tokens: Ints  # for each row
    parent_states: Ints  # the same
    frontier: Ints  # the rows whose states are new
    states: Ints  # the numbers of those
    samples: SampleBatch  # for each of those. Its `unseen` tokens are named by their states.


class TreeSearch:
    """The searches of a step's sequences, which share each pass of the drafter."""

    def __init__(self, step: Step) -> None:
        assert step.search
        self._search: DraftSearch = step.search
        self._batch = step.draft.batch if step.draft else None
        roots, limits = step.search
        kind = Beams if limits.keeps_whole_beams else BestFirst
        self._searches = [kind(count, limits.branches) for count in roots.counts.tolist()]
        self._states = [{ROOT: index} for index in range(len(self._searches))]  # by node
        self._num_states = len(self._searches)
        # The nodes whose KV lies where it belongs: a path that all later nodes will follow.
        self._trunks: list[list[int]] = [[] for _ in self._searches]
        self.depth = 0  # of the frontier

    @property
    def trees(self) -> list[DraftTree]:
        return [search.tree for search in self._searches]

    def advance(self, tokens: list[list[int]], confidences: list[list[float]]) -> SearchPass | None:
        """Take the children of each node of the frontier, and return the next pass, if any."""
        children, limits = zip(tokens, confidences, strict=True), self._search.limits
        self.depth += 1
        gain = 0.0
        for search in self._searches:
            if not search.frontier:
                continue
            first = len(search.tree)
            for parent in search.frontier:
                for token, confidence in zip(*next(children), strict=True):
                    search.tree.add(parent, token, confidence)
            search.on_level(range(first, len(search.tree)))
            gain += _prune_frontier(search, limits)
        if self.depth == limits.depth or gain < limits.pass_cost:
            return None
        return self._next_pass() if any(search.frontier for search in self._searches) else None

    def _next_pass(self) -> SearchPass:
        owners, unseen, frontier = list[int](), [], []  # for each node of the frontier
        tokens, parent_states = list[int](), []  # for each row
        chunks, spans, trees = list[int](), [], {}
        roots = self._search.roots
        for index, search in enumerate(self._searches):
            if not search.frontier:
                continue
            tree, states, nodes = search.tree, self._states[index], search.frontier
            paths = [tree.path_to(node) for node in nodes]
            if self._batch:
                trunk = self._trunks[index]
                rest = {node for path in paths for node in path[len(trunk) :]}
                nodes, shape = tree.lay_out(rest, trunk[-1] if trunk else ROOT)
                start = roots.first_positions.item(index) + len(trunk)
                if shape.is_chain:
                    trunk += nodes
                else:
                    trees[len(chunks)] = shape
                chunks.append(roots.chunks.item(index))
                spans.append((start, start + len(nodes)))
            for node, path in zip(search.frontier, paths, strict=True):
                states[node] = self._num_states + len(owners)
                owners.append(index)
                unseen.append([states[own] for own in path])
                frontier.append(len(tokens) + nodes.index(node))
            tokens += [tree.tokens[node] for node in nodes]
            parent_states += [states[tree.parents[node]] for node in nodes]
        batch = None
        if self._batch:
            batch = self._batch.select(ints(*chunks), *np.array(spans, np.int64).T.copy())
            batch.trees = trees
        samples = roots.samples.take(ints(*owners))
        samples.positions += self.depth
        if samples.features & READS_HISTORY:
            samples.unseen = np.array(unseen, np.int64)
        numbers = np.arange(self._num_states, self._num_states + len(owners))
        self._num_states += len(owners)
        rows = ints(*tokens), ints(*parent_states), ints(*frontier)
        return SearchPass(batch, *rows, numbers, samples)


def _prune_frontier(search: BestFirst, limits: SearchLimits) -> float:
    """Drop the nodes whose children would not pay for their rows. Returns what the rest gain."""
    chances = search.tree.chances(limits.calibrate)
    gains = {n: chances[n] * limits.usual_chance - limits.row_cost for n in search.frontier}
    search.frontier = [node for node, gain in gains.items() if gain >= 0]
    return sum(gains[node] for node in search.frontier)
