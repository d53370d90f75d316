"""Beam search, by the rules of `transformers`. It gives nothing until it ends."""

from collections.abc import Iterator
from math import inf
from operator import attrgetter
from typing import NamedTuple

from kvtransfer.blocks import Footprint
from workers.core.modes.request_group import RequestContext, RequestGroup, generating_sequence
from workers.core.scheduler.beam_choice import BeamCandidate, BeamChoice, SampleChain
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.slots import TOP_K
from workers.protocol.requests import BeamRequest, FinishReason, Sample


class _Hypothesis(NamedTuple):
    """An output that has ended."""

    score: float  # with the length penalty
    output: SampleChain | list[int]  # the tokens alone, unless the request asks for logprobs
    finish: FinishReason

    def samples(self) -> list[Sample]:
        if isinstance(self.output, SampleChain):
            return self.output.samples()
        return list(map(Sample, self.output))


class BeamSearchGroup(RequestGroup):
    """Forks the beams, keeps the `n` best outputs that have ended, and ends the search.

    Between those events, the `BeamSelector` advances the beams without it.
    """

    request: BeamRequest

    def __init__(self, request: BeamRequest, context: RequestContext) -> None:
        self._deepest = 0  # so that after a preemption it waits for room to get that far again
        super().__init__(request, context)

    def new_lead(self) -> Sequence:
        self._hypotheses: list[_Hypothesis] = []
        return self._new_beam([])

    def footprint(self) -> Footprint:
        prompt_tokens, depth = len(self.request.prompt), max(self._deepest, self._depth)
        return Footprint(prompt_tokens + depth, self.request.n, shared=prompt_tokens - 1)

    def on_preempt(self) -> None:
        self._deepest = max(self._deepest, self._depth)
        super().on_preempt()

    def on_candidates(self, ranked: Iterator[BeamCandidate]) -> BeamChoice:
        request, depth = self.request, self._depth + 1
        divisor, survivors = depth**request.length_penalty, []
        for place, candidate in enumerate(ranked, 1):
            if not (finish := self.finish_reason(candidate.token, depth)):
                survivors.append(candidate)
            elif place <= request.n and self._is_among_best(score := candidate.score / divisor):
                self._add_hypothesis(candidate, score, finish)
            if place >= request.n and (len(survivors) == request.n or depth >= request.max_tokens):
                break
        best = self._hypotheses
        if not (survivors and self._is_among_best(survivors[0].score / divisor)):
            for choice in sorted(self.open_choices):
                self.emit(choice, best[choice].samples(), best[choice].finish)
            return BeamChoice([])
        if depth == 1 and not self._deepest:  # tells the router that the prompt is done
            self.emit(min(self.open_choices), [], None)
        self._fork_for(survivors)
        to_beat = best[-1].score if len(best) == request.n else -inf
        return BeamChoice(
            survivors,
            has_all_beams=len(survivors) == request.n,
            length_penalty=request.length_penalty,
            score_to_beat=to_beat,
        )

    @property
    def _depth(self) -> int:
        """The length of each beam's output."""
        return len(self.lead.tokens) - self.lead.prompt_tokens

    def _new_beam(self, output: list[int]) -> Sequence:
        # Enough that `n` go on from one beam, even if every stop token is among its best.
        candidates = self.request.n + len(self.request.stop_tokens)
        return generating_sequence(self.request, TOP_K, output, candidates=candidates)

    def _is_among_best(self, score: float) -> bool:
        return len(self._hypotheses) < self.request.n or score > self._hypotheses[-1].score

    def _add_hypothesis(self, candidate: BeamCandidate, score: float, finish: FinishReason) -> None:
        beam = candidate.beam
        output = candidate.logprobs or [*beam.tokens[beam.prompt_tokens :], candidate.token]
        self._hypotheses.append(_Hypothesis(score, output, finish))
        self._hypotheses.sort(key=attrgetter("score"), reverse=True)
        del self._hypotheses[self.request.n :]

    def _fork_for(self, survivors: list[BeamCandidate]) -> None:
        """Add beams until they are as many as the survivors, each for a survivor with a sibling."""
        parents: set[Sequence] = set()
        for index, survivor in enumerate(survivors):
            if len(self.sequences) == len(survivors):
                return
            if (parent := survivor.beam) in parents:
                fork = self._new_beam(parent.tokens[parent.prompt_tokens :])
                fork.fork_from(parent)
                self.sequences.append(fork)
                survivors[index] = survivor._replace(beam=fork)
            parents.add(parent)
