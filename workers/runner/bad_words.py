"""Bans the last token of each bad word that a sequence's output has begun, without a wait."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workers.backends.attention import Upload
from workers.core.arrays import Ints, Objects, offsets_of
from workers.core.scheduler.sampling import BAD_WORDS, SampleBatch
from workers.runner.token_lists import TokenListCache, TokenLists, cells_of


class _BadWords(NamedTuple):
    """The words of some rows, numbered across them all."""

    tail_tokens: int  # how much of each row's output they look at
    # For each token but a word's last, three rows: its place among the tails, its id, and its word.
    checks: Ints
    cells: Ints  # of each word's last token, in the flattened scores


def ban_bad_words(
    upload: Upload, cache: TokenListCache, scores: Tensor, batch: SampleBatch, unseen: Tensor | None
) -> None:
    """The words are matched on the device, which alone has the `unseen` tokens."""
    if not len(rows := batch.rows_with(BAD_WORDS)):
        return
    length, checks, cells = cache.joined(_join, batch, rows, scores.shape[1])
    if unseen is not None and len(rows) < len(batch):
        unseen = unseen[upload(rows)]
    tails = _tails(batch.requests[rows], length, unseen, upload).flatten()
    places, expected, word_of = upload(checks).unbind()
    differs = tails.index_select(0, places) != expected
    mismatches = scores.new_zeros(len(cells)).index_add_(0, word_of, differs.float())
    bans = torch.zeros_like(mismatches).masked_fill_(mismatches == 0, -torch.inf)
    scores.view(-1).index_add_(0, upload(cells), bans)


def _join(lists: list[TokenLists], rows: Ints, shape: tuple[int, int]) -> _BadWords:
    starts, ends = [own.bad_word_starts for own in lists], [own.bad_word_ends for own in lists]
    checks, counts = np.concatenate(starts, 1), [own.shape[1] for own in starts]
    length = int(checks[0].max())
    tail_ends = np.arange(1, len(rows) + 1) * length
    first_words = offsets_of(np.array([len(own) for own in ends]))[:-1]
    checks[0] = tail_ends.repeat(counts) - checks[0]
    checks[2] += first_words.repeat(counts)
    return _BadWords(length, checks, cells_of(ends, rows, shape[1]))


def _tails(requests: Objects, length: int, unseen: Tensor | None, upload: Upload) -> Tensor:
    """The last tokens of each row's output, padded with -1 in front."""
    known = np.full((len(requests), length), -1, np.int64)
    for row, request in enumerate(requests):
        output = request.tokens[max(request.prompt_tokens, len(request.tokens) - length) :]
        known[row, length - len(output) :] = output
    if unseen is None:
        return upload(known)
    tokens = torch.cat([upload(known), unseen], 1)
    return tokens.gather(1, tokens.clamp(max=0).argsort(dim=1, stable=True)[:, -length:])
