"""Beam search, by the rules of `transformers`. It gives nothing until it ends."""

from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple, cast

from kvtransfer.blocks import Footprint
from workers.core.modes.request_group import Emit, RequestGroup
from workers.core.scheduler.group import QueuePosition
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.step import Candidate, Chunk, Result, TopKRequest
from workers.protocol.requests import BeamRequest, FinishReason, Sample

_score = attrgetter("score")


class _Path(NamedTuple):
    score: float = 0.0
    samples: tuple[Sample, ...] = ()


class _Extension(NamedTuple):
    score: float
    parent: Sequence
    sample: Sample


class _Hypothesis(NamedTuple):
    score: float  # with the length penalty
    samples: list[Sample]
    finish: FinishReason


class BeamSearch(RequestGroup):
    """Its beams may take different steps to get their candidates, and then move on together."""

    request: BeamRequest

    def __init__(
        self,
        queue_position: QueuePosition,
        request: BeamRequest,
        outputs: dict[int, list[int]],
        emit: Emit,
    ) -> None:
        self._deepest = 0  # so that after a preemption it waits for room to get that far again
        super().__init__(queue_position, request, outputs, emit)

    def new_lead(self) -> Sequence:
        lead = super().new_lead()
        self._paths = {lead: _Path()}
        self._candidates: dict[Sequence, list[Candidate]] = {}
        self._hypotheses: list[_Hypothesis] = []
        return lead

    def footprint(self) -> Footprint:
        prompt_tokens = len(self.request.prompt)
        return Footprint(prompt_tokens + self._deepest, self.request.n, shared=prompt_tokens - 1)

    def reading(self, sequence: Sequence) -> TopKRequest:
        return TopKRequest(self.draw(sequence), self.request.n + len(self.request.stop_tokens))

    def take(self, sequence: Sequence, chunk: Chunk, result: Result | None) -> None:
        sequence.commit(chunk.end)
        if result is not None:
            self._candidates[sequence] = cast(list[Candidate], result)
        if len(self._candidates) == len(self.sequences):
            self._select()

    def _select(self) -> None:
        beam_width, depth = self.request.n, len(self._paths[self.lead].samples) + 1
        extensions = [
            _Extension(self._paths[beam].score + score, beam, sample)
            for beam in self.sequences
            for score, sample in self._candidates.pop(beam)
        ]
        divisor, survivors = depth**self.request.length_penalty, list[_Extension]()
        for rank, extension in enumerate(sorted(extensions, key=_score, reverse=True)):
            finish = self.finish_reason(extension.sample.token, depth)
            if finish and rank < beam_width:
                samples = [*self._paths[extension.parent].samples, extension.sample]
                self._hypotheses.append(_Hypothesis(extension.score / divisor, samples, finish))
            elif not finish and len(survivors) < beam_width:
                survivors.append(extension)
        self._hypotheses = best = sorted(self._hypotheses, key=_score, reverse=True)[:beam_width]
        if survivors and (len(best) < beam_width or survivors[0].score / divisor > best[-1].score):
            if not self._deepest:  # tells the router that the prompt is done
                self.emit(min(self.open_choices), [], None)
            self._deepest = max(self._deepest, depth)
            self._advance(survivors)
        else:
            for choice in sorted(self.open_choices):
                self.emit(choice, best[choice].samples, best[choice].finish)

    def _advance(self, survivors: list[_Extension]) -> None:
        """A beam's first child takes over its blocks. The others copy the partial one."""
        beams: dict[Sequence, _Path] = {}
        for score, parent, sample in survivors:
            beam = parent
            if parent in beams:
                beam = replace(parent, tokens=list(parent.tokens), hashes=[])
                beam.share_cache(parent)
            beams[beam] = _Path(score, (*self._paths[parent].samples, sample))
        for beam, path in beams.items():
            beam.tokens.append(path.samples[-1].token)
        for beam in self.sequences:
            if beam not in beams:
                beam.release()
        self.sequences, self._paths = list(beams), beams
