"""What the `BeamSelector` and a search's group tell each other at an event."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from workers.core.scheduler.sequence import Sequence
from workers.protocol.requests import Sample


@dataclass(slots=True, eq=False)
class SampleChain:
    """An output with its logprobs, as a linked list whose beginning other beams share."""

    before: "SampleChain | None"
    last: Sample

    def samples(self) -> list[Sample]:
        chain: SampleChain | None = self
        samples = []
        while chain:
            samples.append(chain.last)
            chain = chain.before
        return samples[::-1]


class BeamCandidate(NamedTuple):
    """A token that a beam could go on with."""

    beam: Sequence
    token: int
    score: float  # of the beam's output with this token
    logprobs: SampleChain | None  # of the same, if the request asks for them
    position: int  # in the selector's ranking


class BeamChoice(NamedTuple):
    """How a search goes on."""

    survivors: list[BeamCandidate]  # the best first, and as many as it has beams; none if it ends
    has_all_beams: bool = True  # if not, the group is called in the next step too, to fork more
    # It is also called once the best beam's `score / length ** length_penalty <= score_to_beat`.
    length_penalty: float = 1.0
    score_to_beat: float = -inf
