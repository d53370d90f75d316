"""A step, as the scheduler hands it to the model runner, and the result that comes back."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workers.core.arrays import Bools, Ints
from workers.core.scheduler.batch import Batch
from workers.core.scheduler.draft_tree import Calibration, DraftTree
from workers.core.scheduler.sampling import SampleBatch
from workers.protocol.requests import Sample

_NO_TOKENS = np.zeros(0, np.int64)


class LabelLogprobs(NamedTuple):
    """Asks for a sample after each of these rows of a chunk, whose alternatives are the labels."""

    rows: list[int]
    labels: list[int]


class PromptLogprobs(NamedTuple):
    """Asks for a sample of each of these tokens, which follow a chunk's last rows one for one."""

    tokens: list[int]
    alternatives: int


LogitsRequest = LabelLogprobs | PromptLogprobs


class CountUpdate(NamedTuple):
    """Changes to the device's token counts, which the penalties read."""

    prompts: list[tuple[list[int], list[int]]]  # rows that start afresh, and their prompt's tokens
    rows: Ints  # each gains one of the `tokens`
    tokens: Ints
    removed: tuple[Ints, Ints] | None = None  # rows and tokens that beams have dropped


class Drafts(NamedTuple):
    """How a step's sampled rows form trees. A root is a sequence's last known token."""

    # For each row of the `SampleBatch`:
    parents: Ints  # the row that it follows; a root is its own parent
    depths: Ints
    nodes: Ints  # its index among its sequence's rows
    # For each sequence that has drafts, those with the most first:
    roots: Ints
    counts: Ints
    # The node of its last sample that was accepted last. If that sample is in flight, this is its
    # root, and the device adds the sequence's shift.
    previous_nodes: Ints
    draft_chunks: Ints  # its chunk in the draft model's batch, if that model has KV

    @property
    def are_chains(self) -> bool:
        return bool((self.nodes == self.depths).all())


class DraftRoots(NamedTuple):
    """The sequences that a drafter goes on from, each at its last known token."""

    samples: SampleBatch  # a row for each
    counts: Ints  # the most drafts of each
    previous_nodes: Ints  # as in `Drafts`
    chunks: Ints  # in the draft model's batch, if that model has KV
    first_positions: Ints  # where in that cache the first draft goes


class SearchLimits(NamedTuple):
    """The shape that a search may give its trees, and what going further costs, in tokens."""

    branches: int
    depth: int
    keeps_whole_beams: bool
    calibrate: Calibration = lambda confidence: confidence
    usual_chance: float = 1.0  # that a node has a child that is accepted, if it is itself
    row_cost: float = 0.0  # of verifying a node
    pass_cost: float = 0.0  # of one more pass of the drafter


class DraftSearch(NamedTuple):
    """Asks the drafter for a `DraftTree` for each root, in a step with no batch of the target's."""

    roots: DraftRoots
    limits: SearchLimits


class PendingTokens(NamedTuple):
    """Input rows whose token depends on the step before, which is still in flight."""

    rows: Ints
    sources: Ints  # the sequence's root among that step's sampled rows
    # True for the token sampled at the last accepted row there, and false for that row's input.
    is_sample: Bools


class DraftBatch(NamedTuple):
    """The work of a draft model that has KV of its own."""

    batch: Batch
    tokens: Ints  # for each row; those that the device has yet to make are arbitrary
    target_chunks: Ints  # the chunk of the same sequence in the target's batch, or -1
    pending: PendingTokens | None


@dataclass(slots=True)
class Step:
    """One forward pass of the target, the draft model's work beside it, and what to read out."""

    batch: Batch | None = None  # the target's
    tokens: Ints = field(default_factory=lambda: _NO_TOKENS)  # its rows', or a search's roots
    pending: PendingTokens | None = None
    samples: SampleBatch | None = None
    drafts: Drafts | None = None
    top_k: SampleBatch | None = None  # the rows of beams
    logits_requests: dict[int, LogitsRequest] = field(default_factory=dict)  # by chunk
    counts: CountUpdate | None = None
    draft: DraftBatch | None = None
    search: DraftSearch | None = None


class Logprobs(NamedTuple):
    """The model's own logprobs, before any penalty, bias or temperature."""

    chosen: NDArray[np.float32]  # in the shape of the tokens
    top_values: NDArray[np.float32]  # [row, alternative]
    top_tokens: Ints


class SampleResult(NamedTuple):
    """The tokens of a `SampleBatch`: one for each row, or for a beam its best candidates."""

    tokens: Ints  # [row, candidate]
    logprobs: Logprobs | None = None  # if any row asked for them
    scores: NDArray[np.float32] | None = None  # of a beam's candidates, which are best first

    def sample(self, row: int, alternatives: int, candidate: int = 0) -> Sample:
        """With logprobs, unless `alternatives` is negative."""
        token = self.tokens.item(row, candidate)
        if alternatives < 0:
            return Sample(token)
        assert self.logprobs
        chosen, values, tokens = self.logprobs
        others = zip(*(top[row, :alternatives].tolist() for top in (tokens, values)), strict=True)
        return Sample(token, chosen.item(row, candidate), tuple(others))


@dataclass(slots=True)
class StepResult:
    """What the device made of a `Step`."""

    samples: SampleResult | None = None
    sampled_inputs: Ints | None = None  # with drafts: the input token of each sampled row
    # Slots whose grammar's mask was late. Their samples are dropped, and made again later.
    late_slots: list[int] = field(default_factory=list)
    top_k: SampleResult | None = None
    logprobs: dict[int, list[Sample]] = field(default_factory=dict)  # for each `LogitsRequest`
    trees: list[DraftTree] = field(default_factory=list)  # for each root of a search
