"""What a step asks of the sampler, as columns with an entry for each row of logits."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from workers.core.arrays import Bools, Ints, Objects
from workers.protocol.requests import SamplingParams

# Bits of the `features` column, by which the sampler skips the work that no row needs.
RANDOM = 1 << 0
TRUNCATION = 1 << 1  # top-k or top-p
PENALTIES = 1 << 2
LOGIT_BIAS = 1 << 3
MIN_TOKENS = 1 << 4  # the stop tokens are banned
ALLOWED_TOKENS = 1 << 5
BAD_WORDS = 1 << 6
GRAMMAR = 1 << 7
READS_HISTORY = PENALTIES | BAD_WORDS | GRAMMAR

PARAMS_DTYPE = np.dtype(
    [
        ("features", np.int32),
        ("temperature", np.float32),
        ("top_k", np.int32),  # 0 keeps every token
        ("top_p", np.float32),  # infinite keeps every token
        ("min_p", np.float32),
        ("repetition_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("logprobs", np.int32),  # the alternatives to report, or -1 for no logprobs
        ("min_length", np.int32),  # stop tokens are banned before this position
        ("candidates", np.int32),  # how many tokens a beam needs ranked
        ("count_row", np.int64),  # its row of the device's token counts, or -1
    ],
    align=True,  # as a kernel's struct is
)
_INT32_MAX = 2**31 - 1


class Guide(Protocol):
    """Knows which tokens one sequence's grammar allows."""

    @property
    def is_quick(self) -> bool:
        """Whether a step may ask for masks that were not prepared. False after a late one."""

    @property
    def error(self) -> str:
        """Why the grammar cannot go on. The guide is then never quick or prepared."""

    def prepare(self) -> bool:
        """Start on the mask that follows the known tokens, and say whether that is ready."""

    def request_mask(self, unseen: list[int]) -> Callable[[], bytes | None]:
        """Start on a bit for each token that may follow the known ones and these.

        The result waits briefly. Its mask is empty if no token can follow, and None if it is late.
        """

    def close(self) -> None:
        """Free the parser's state, since the sequence has ended."""


@dataclass(slots=True, eq=False, weakref_slot=True)
class SampleRequest:
    """How one sequence is sampled, for as long as it runs."""

    params: SamplingParams
    choice: int
    tokens: list[int]  # the sequence's own list, which grows
    prompt_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    min_tokens: int = 0
    candidates: int = 0  # if any, this many best tokens are ranked, and none is sampled
    guide: Guide | None = None

    def record(self) -> tuple[float, ...]:
        """This request as an entry of an array of `PARAMS_DTYPE`."""
        params = self.params
        needs = {
            RANDOM: params.temperature > 0,
            TRUNCATION: params.temperature > 0 and (params.top_k or params.top_p < 1),
            PENALTIES: params.has_penalties,
            LOGIT_BIAS: params.logit_bias,
            MIN_TOKENS: self.min_tokens and self.stop_tokens,
            ALLOWED_TOKENS: params.allowed_tokens,
            BAD_WORDS: params.bad_words,
            GRAMMAR: self.guide,
        }
        return (
            sum(feature for feature, is_needed in needs.items() if is_needed),
            params.temperature,
            min(params.top_k or 0, _INT32_MAX),
            params.top_p if params.top_p < 1 else np.inf,
            params.min_p,
            params.repetition_penalty,
            params.frequency_penalty,
            params.presence_penalty,
            -1 if params.logprobs is None else min(params.logprobs, _INT32_MAX),
            self.prompt_tokens + self.min_tokens,
            self.candidates,
            -1,
        )


@dataclass(slots=True)
class SampleBatch:
    """The rows of a step whose logits are sampled: a sequence's last token, and then its drafts.

    The columns that are None would be needed by no row.
    """

    slots: Ints
    chunks: Ints  # the index of the row's chunk in the step's `Batch`
    rows: Ints  # the index of the row among that batch's tokens
    positions: Ints  # of the token to sample
    params: NDArray[np.void]  # of `PARAMS_DTYPE`
    requests: Objects  # each a `SampleRequest`
    features: int  # no row has other bits than these
    max_logprobs: int  # the most alternatives that a row reports, or -1 if none has logprobs
    # The tokens that follow the request's known ones and that only the device has: a sample in
    # flight, or a path of drafts. Each is an index into the batch's tokens, with -1 in front.
    unseen: Ints | None = None
    masks: Objects | None = None  # a grammar's bits, which the runner fetches; empty allows all
    # The columns of the batch's `Shifts`. Drafts that the step before accepts add to `positions`,
    # and come before the `unseen` tokens.
    shift_sources: Ints | None = None
    shift_limits: Ints | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def needs(self, features: int) -> Bools:
        """For each row, whether it has any of these bits."""
        has_any: Bools = self.params["features"] & features != 0
        return has_any

    def rows_with(self, features: int) -> Ints:
        return self.needs(features).nonzero()[0]

    def take(self, index: Ints | slice) -> "SampleBatch":
        columns = (getattr(self, field.name) for field in fields(self))
        taken: list[Any] = [c[index] if isinstance(c, np.ndarray) else c for c in columns]
        return SampleBatch(*taken)
