"""A step, as the scheduler hands it to the runner."""

from dataclasses import dataclass

from kvtransfer.layout import PoolId
from workers.cache.table import BlockCopy, Pages
from workers.request import Sample, SamplingParams


@dataclass(slots=True)
class Draw:
    """All that decides a sampled token, besides the logits."""

    params: SamplingParams
    choice: int
    position: int
    prompt_tokens: int
    history: list[int]  # the tokens known so far; left empty when no penalty reads them
    banned: frozenset[int]


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence, for one model."""

    start: int
    end: int
    tokens: list[int]
    # When set, the last token is not among `tokens`: it is this draw of the previous step.
    carried_from: int | None
    pages: dict[PoolId, Pages]
    copies: list[BlockCopy]
    draw: Draw | None  # when set, sample the token at position `end`


# The chunks for each model. Only the target's have draws.
Step = dict[str, list[Chunk]]
# For each draw, in order, the tokens that it gave: at least one.
StepResult = list[list[Sample]]
