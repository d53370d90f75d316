"""The lists of tokens that requests bias or ban, as arrays on the host."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from workers.core.arrays import Ints
from workers.core.scheduler.sampling import SampleBatch, SampleRequest

T = TypeVar("T")


class TokenLists:
    """One request's lists. Each becomes an array when it is first read."""

    def __init__(self, request: SampleRequest) -> None:
        self.params, self._stop_tokens = request.params, request.stop_tokens

    @cached_property
    def biased_tokens(self) -> Ints:
        return np.fromiter(self.params.logit_bias, np.int64)

    @cached_property
    def biases(self) -> NDArray[np.float32]:
        return np.fromiter(self.params.logit_bias.values(), np.float32)

    @cached_property
    def stop_tokens(self) -> Ints:
        return np.fromiter(self._stop_tokens, np.int64)

    @cached_property
    def bad_word_ends(self) -> Ints:
        """The last token of each bad word."""
        return np.array([word[-1] for word in self.params.bad_words], np.int64)

    @cached_property
    def bad_word_starts(self) -> Ints:
        """For their other tokens, three rows: the distance from the end, the id, and the word."""
        starts = [
            (len(word) - 1 - place, token, number)
            for number, word in enumerate(self.params.bad_words)
            for place, token in enumerate(word[:-1])
        ]
        return np.array(starts, np.int64).T.copy()


# From some rows' lists, the indices of those rows, and the shape of the batch's scores.
Join = Callable[[list[TokenLists], Ints, tuple[int, int]], T]


class TokenListCache:
    """Keeps a request's `TokenLists` while it lives, and what is joined from them while in use.

    A step may sample several batches: parts of its rows, beams, and each level of its drafts.
    """

    def __init__(self) -> None:
        self._by_sequence: WeakKeyDictionary[SampleRequest, TokenLists] = WeakKeyDictionary()
        # Choices and beams share their request's. A value holds the objects whose ids are its key.
        self._by_request: WeakValueDictionary[tuple[int, int], TokenLists] = WeakValueDictionary()
        self._this_step: dict[Hashable, Any] = {}
        self._last_step: dict[Hashable, Any] = {}

    def start_step(self) -> None:
        """Forget the joined arrays that the last step did not use."""
        self._last_step, self._this_step = self._this_step, {}

    def joined(self, join: Join[T], batch: SampleBatch, rows: Ints, vocab_size: int) -> T:
        """The result of `join` for these rows. Later steps share it, so it must not be changed."""
        requests, shape = tuple(batch.requests[rows].tolist()), (len(batch), vocab_size)
        key = join, shape, rows.tobytes(), requests
        joined: T | None = self._this_step.get(key, self._last_step.get(key))
        if joined is None:
            joined = join([self._lists_of(request) for request in requests], rows, shape)
        self._this_step[key] = joined
        return joined

    def _lists_of(self, request: SampleRequest) -> TokenLists:
        if (lists := self._by_sequence.get(request)) is None:
            key = id(request.params), id(request.stop_tokens)
            lists = self._by_request.setdefault(key, TokenLists(request))
            self._by_sequence[request] = lists
        return lists


def cells_of(tokens: list[Ints], rows: Ints, vocab_size: int) -> Ints:
    """Where these tokens of each of these rows are, in the flattened scores."""
    cells = np.concatenate(tokens)
    cells += (rows * vocab_size).repeat([len(own) for own in tokens])
    return cells
