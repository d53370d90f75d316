"""Beam search, by the rules of `transformers`. It gives nothing until it ends."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from kvtransfer.blocks import Footprint
from workers.core.modes.request_group import RequestContext, RequestGroup, generating_sequence
from workers.core.scheduler.group import BeamCandidate, BeamChoice
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.slots import TOP_K
from workers.protocol.requests import BeamRequest, FinishReason, Sample


@dataclass(slots=True, eq=False)
class _Path:
    """An output with its logprobs, as a linked list whose beginning other beams share."""

    before: "_Path | None"
    last: Sample

    def samples(self) -> list[Sample]:
        path: _Path | None = self
        samples = []
        while path:
            samples.append(path.last)
            path = path.before
        return samples[::-1]


class _Hypothesis(NamedTuple):
    """An output that has ended."""

    score: float  # with the length penalty
    output: _Path | list[int]  # the tokens alone, unless the request asks for logprobs
    finish: FinishReason

    def samples(self) -> list[Sample]:
        if isinstance(self.output, _Path):
            return self.output.samples()
        return list(map(Sample, self.output))


class BeamSearchGroup(RequestGroup):
    """Forks the beams, keeps the `n` best outputs that have ended, and ends the search.

    Between those events, the `BeamSelector` advances the beams without it.
    """

    request: BeamRequest

    def __init__(self, request: BeamRequest, context: RequestContext) -> None:
        self._deepest = 0  # so that after a preemption it waits for room to get that far again
        self._has_logprobs = request.sampling.logprobs is not None
        super().__init__(request, context)

    def new_lead(self) -> Sequence:
        self._paths: list[_Path | None] = [None]  # by the beam's rank, if there are logprobs
        self._hypotheses: list[_Hypothesis] = []
        return self._new_beam([])

    def footprint(self) -> Footprint:
        prompt_tokens, depth = len(self.request.prompt), max(self._deepest, self._depth)
        return Footprint(prompt_tokens + depth, self.request.n, shared=prompt_tokens - 1)

    def on_preempt(self) -> None:
        self._deepest = max(self._deepest, self._depth)
        super().on_preempt()

    def on_candidates(self, ranked: Iterator[BeamCandidate]) -> BeamChoice:
        beam_width, best, depth = self.request.n, self._hypotheses, self._depth + 1
        divisor, survivors = depth**self.request.length_penalty, []
        for place, candidate in enumerate(ranked, 1):
            if not (finish := self.finish_reason(candidate.sample.token, depth)):
                survivors.append(candidate)
            elif place <= beam_width:
                best.append(_Hypothesis(candidate.score / divisor, self._output(candidate), finish))
                best.sort(key=attrgetter("score"), reverse=True)
                del best[beam_width:]
            is_last_token = depth >= self.request.max_tokens
            if place >= beam_width and (len(survivors) == beam_width or is_last_token):
                break
        may_end = len(best) == beam_width
        if not survivors or (may_end and survivors[0].score / divisor <= best[-1].score):
            for choice in sorted(self.open_choices):
                self.emit(choice, best[choice].samples(), best[choice].finish)
            return BeamChoice([])
        if depth == 1 and not self._deepest:  # tells the router that the prompt is done
            self.emit(min(self.open_choices), [], None)
        if self._has_logprobs:
            self._paths = [_Path(self._paths[own.beam_rank], own.sample) for own in survivors]
        self._fork_for(survivors)
        may_fork = len(survivors) < beam_width
        return BeamChoice(survivors, wants_next=may_end or may_fork or self._has_logprobs)

    @property
    def _depth(self) -> int:
        """The length of each beam's output."""
        return len(self.lead.tokens) - self.lead.prompt_tokens

    def _new_beam(self, output: list[int]) -> Sequence:
        # Enough that `n` go on from one beam, even if every stop token is among its best.
        candidates = self.request.n + len(self.request.stop_tokens)
        return generating_sequence(self.request, TOP_K, output, candidates=candidates)

    def _output(self, candidate: BeamCandidate) -> _Path | list[int]:
        if self._has_logprobs:
            return _Path(self._paths[candidate.beam_rank], candidate.sample)
        beam = candidate.beam
        return [*beam.tokens[beam.prompt_tokens :], candidate.sample.token]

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
