"""Beam search, by the rules of `transformers`. It gives nothing until it ends."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from kvtransfer.blocks import Footprint
from workers.core.modes.request_group import RequestContext, RequestGroup, generating_sequence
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
        self._candidates: dict[Sequence, tuple[SampleResult, int]] = {}
        self._hypotheses: list[_Hypothesis] = []
        return lead

    def footprint(self) -> Footprint:
        prompt_tokens = len(self.request.prompt)
        return Footprint(prompt_tokens + self._deepest, self.request.n, shared=prompt_tokens - 1)

    def on_candidates(self, sequence: Sequence, result: SampleResult, row: int) -> None:
        self._candidates[sequence] = result, row
        if len(self._candidates) == len(self.sequences):
            self._select()

    def _new_beam(self, output: list[int]) -> Sequence:
        return generating_sequence(self.request, TOP_K, output, candidates=self._candidate_count)

    def _select(self) -> None:
        beam_width, depth = self.request.n, len(self.lead.tokens) - self.lead.prompt_tokens + 1
        divisor, survivors = depth**self.request.length_penalty, list[tuple[Sequence, _Node]]()
        for rank, (beam, node) in enumerate(self._best_extensions()):
            finish = self.finish_reason(node.sample.token, depth)
            if finish and rank < beam_width:
                self._hypotheses.append(_Hypothesis(node.score / divisor, node, finish))
            elif not finish and len(survivors) < beam_width:
                survivors.append((beam, node))
            is_settled = len(survivors) == beam_width or depth >= self.request.max_tokens
            if is_settled and rank + 1 >= beam_width:
                break
        self._candidates.clear()
        best = sorted(self._hypotheses, key=attrgetter("score"), reverse=True)[:beam_width]
        self._hypotheses = best
        if survivors and (
            len(best) < beam_width or survivors[0][1].score / divisor > best[-1].score
        ):
            if not self._deepest:  # tells the router that the prompt is done
                self.emit(min(self.open_choices), [], None)
            self._deepest = max(self._deepest, depth)
            self._advance(survivors)
        else:
            for choice in sorted(self.open_choices):
                self.emit(choice, best[choice].leaf.samples(), best[choice].finish)

    def _best_extensions(self) -> Iterator[tuple[Sequence, _Node]]:
        """Every candidate of every beam, the best first."""
        rows = []
        for beam in self.sequences:
            result, row = self._candidates[beam]
            assert result.scores is not None
            own = result.scores[row, : self._candidate_count]
            rows.append(own.astype(np.float64) + self._leaves[beam].score)
        scores, alternatives = np.concatenate(rows), self.request.sampling.logprobs
        for index in np.argsort(-scores, kind="stable").tolist():
            beam = self.sequences[index // len(rows[0])]
            result, row = self._candidates[beam]
            sample = result.sample(
                row, -1 if alternatives is None else alternatives, index % len(rows[0])
            )
            yield beam, _Node(self._leaves[beam], sample, scores.item(index))

    def _advance(self, survivors: list[tuple[Sequence, _Node]]) -> None:
        """A beam's first child takes it over. Each other child takes over a beam that has none.

        That exchanges only what follows their common ancestor, so a step does not copy the context.
        """
        parents = {parent for parent, _ in survivors}
        childless = [beam for beam in self.sequences if beam not in parents]
        leaves: dict[Sequence, _Node] = {}
        for parent, node in survivors:
            beam = parent
            if parent in leaves and childless:
                beam = childless.pop()
                differing = _distance_to_common_ancestor(self._leaves[beam], self._leaves[parent])
                beam.follow(parent, len(parent.tokens) - differing)
            elif parent in leaves:
                beam = self._new_beam(parent.tokens[parent.prompt_tokens :])
                beam.fork_from(parent)
            leaves[beam] = node
        for beam, node in leaves.items():
            beam.append(node.sample.token)
        for beam in childless:
            beam.release()
        self.sequences, self._leaves = list(leaves), leaves


def _distance_to_common_ancestor(one: _Node | None, other: _Node | None) -> int:
    """The two are equally deep."""
    distance = 0
    while one is not other:
        assert one and other
        one, other, distance = one.parent, other.parent, distance + 1
    return distance
