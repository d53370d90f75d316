"""Beam search, by the rules of `transformers`. It gives nothing until it ends."""

from collections.abc import Iterator
from dataclasses import dataclass
from heapq import heapify, heappop, heapreplace
from math import inf, isnan
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtransfer.blocks import Footprint
from workers.core.modes.request_group import RequestContext, RequestGroup, generating_sequence
from workers.core.scheduler.group import NextTokens
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.slots import TOP_K
from workers.core.scheduler.step import SampleResult
from workers.protocol.requests import BeamRequest, FinishReason, Sample


@dataclass(slots=True, eq=False)
class _Node:
    """One token of the search tree. A beam is a leaf, and shares its ancestors with others."""

    parent: "_Node | None"
    sample: Sample
    score: float  # of the path that ends here

    def samples(self) -> list[Sample]:
        node, samples = self, []
        while node.parent:
            samples.append(node.sample)
            node = node.parent
        return samples[::-1]


# A beam's best next tokens: their scores, the result that has the rest, and their row in both.
_Candidates = tuple[NDArray[np.float32], SampleResult, int]


class _Hypothesis(NamedTuple):
    """A path that has ended."""

    score: float  # with the length penalty
    leaf: _Node
    finish: FinishReason


class BeamSearchGroup(RequestGroup):
    """Keeps the `n` best paths. Beams may get their candidates in different steps, then move on."""

    request: BeamRequest

    def __init__(self, request: BeamRequest, context: RequestContext) -> None:
        self._deepest = 0  # so that after a preemption it waits for room to get that far again
        self._candidate_count = request.n + len(request.stop_tokens)
        super().__init__(request, context)

    def new_lead(self) -> Sequence:
        lead = self._new_beam([])
        self._leaves = {lead: _Node(None, Sample(0), 0.0)}
        self._candidates: dict[Sequence, _Candidates] = {}
        self._hypotheses: list[_Hypothesis] = []
        return lead

    def footprint(self) -> Footprint:
        prompt_tokens = len(self.request.prompt)
        return Footprint(prompt_tokens + self._deepest, self.request.n, shared=prompt_tokens - 1)

    def on_candidates(self, beams: list[Sequence], result: SampleResult, row: int) -> NextTokens:
        assert result.scores is not None
        scores = result.scores[:, : self._candidate_count]
        for own_row, beam in enumerate(beams, row):
            self._candidates[beam] = scores, result, own_row
        return self._select() if len(self._candidates) == len(self.sequences) else {}

    def _new_beam(self, output: list[int]) -> Sequence:
        return generating_sequence(self.request, TOP_K, output, candidates=self._candidate_count)

    def _select(self) -> NextTokens:
        request, lead, best = self.request, self.lead, self._hypotheses
        beam_width, depth = request.n, len(lead.tokens) - lead.prompt_tokens + 1
        divisor, survivors = depth**request.length_penalty, list[tuple[Sequence, _Node]]()
        alternatives = -1 if request.sampling.logprobs is None else request.sampling.logprobs
        for rank, (score, beam, column) in enumerate(self._ranked_candidates(), 1):
            _, result, row = self._candidates[beam]
            node = _Node(self._leaves[beam], result.sample(row, alternatives, column), score)
            if not (finish := self.finish_reason(node.sample.token, depth)):
                survivors.append((beam, node))
            elif rank <= beam_width:
                best.append(_Hypothesis(score / divisor, node, finish))
                best.sort(key=attrgetter("score"), reverse=True)
                del best[beam_width:]
            if rank >= beam_width and (len(survivors) == beam_width or depth >= request.max_tokens):
                break
        self._candidates.clear()
        if survivors and (
            len(best) < beam_width or survivors[0][1].score / divisor > best[-1].score
        ):
            if not self._deepest:  # tells the router that the prompt is done
                self.emit(min(self.open_choices), [], None)
            self._deepest = max(self._deepest, depth)
            return self._advance(survivors)
        for choice in sorted(self.open_choices):
            self.emit(choice, best[choice].leaf.samples(), best[choice].finish)
        return {}

    def _ranked_candidates(self) -> Iterator[tuple[float, Sequence, int]]:
        """Each one's total score, beam and column. The best is first, or of equals the earliest.

        A beam's own are in that order already, so this merge reads little more than the winners.
        """
        heap = [(self._cost(beam, 0), index, 0) for index, beam in enumerate(self.sequences)]
        heapify(heap)
        while heap:
            cost, index, column = heap[0]
            beam = self.sequences[index]
            yield -cost, beam, column
            scores, _, _ = self._candidates[beam]
            if (column := column + 1) < scores.shape[1]:
                heapreplace(heap, (self._cost(beam, column), index, column))
            else:
                heappop(heap)

    def _cost(self, beam: Sequence, column: int) -> float:
        """A candidate's total score, negated. NaN goes last, or it would disorder the heap."""
        scores, _, row = self._candidates[beam]
        score: float = self._leaves[beam].score + scores.item(row, column)
        return inf if isnan(score) else -score

    def _advance(self, survivors: list[tuple[Sequence, _Node]]) -> NextTokens:
        """A beam's first child takes it over. Each other child takes over a beam that has none.

        That exchanges only what follows their common ancestor, so a step does not copy the context.
        """
        parents = dict(survivors)
        childless = [beam for beam in self.sequences if beam not in parents]
        leaves: dict[Sequence, _Node] = {}
        tokens: NextTokens = {}
        for parent, node in survivors:
            beam = parent
            if parent in leaves and childless:
                beam = childless.pop()
                differing = _distance_to_common_ancestor(self._leaves[beam], self._leaves[parent])
                beam.follow(parent, len(parent.tokens) - differing)
            elif parent in leaves:
                beam = self._new_beam(parent.tokens[parent.prompt_tokens :])
                beam.fork_from(parent)
            leaves[beam], tokens[beam] = node, node.sample.token
        for beam in childless:
            beam.release()
        self.sequences, self._leaves = list(leaves), leaves
        return tokens


def _distance_to_common_ancestor(one: _Node | None, other: _Node | None) -> int:
    """The two are equally deep."""
    distance = 0
    while one is not other:
        assert one and other
        one, other, distance = one.parent, other.parent, distance + 1
    return distance
