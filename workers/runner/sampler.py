"""Batched sampling in PyTorch: the reference for fused kernels. It never waits for the device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.backends.base import Backend
from workers.core.arrays import Ints
from workers.core.scheduler import sampling
from workers.core.scheduler.sampling import SampleBatch
from workers.runner.bad_words import ban_bad_words
from workers.runner.noise import gumbel
from workers.runner.penalties import Penalties
from workers.runner.sample_rows import SampleRows
from workers.runner.token_lists import TokenListCache, TokenLists, cells_of
from workers.runner.token_masks import token_masks

# These change a few scores of a row.
SPARSE_FEATURES = sampling.LOGIT_BIAS | sampling.MIN_TOKENS | sampling.BAD_WORDS
Change = Callable[[Tensor, SampleBatch, SampleRows], None]


def logprobs_of(tokens: Tensor, logprobs: Tensor, alternatives: int) -> list[Tensor]:
    """The fields of `Logprobs`, for a row of `tokens` in each row of `logprobs`."""
    return [logprobs.gather(1, tokens), *logprobs.topk(min(alternatives, logprobs.shape[1]))]


class Sampler:
    """Turns logits into tokens, by the columns of a `SampleBatch` and its `SampleRows`."""

    # For these it reads only the `SampleRows`, so a graph can capture it.
    graph_features = 0

    def __init__(self, backend: Backend, penalties: Penalties) -> None:
        self.penalties, self.token_lists = penalties, TokenListCache()
        self._upload, self._argmax = backend.upload, backend.argmax

    def sample(self, logits: Tensor, batch: SampleBatch, rows: SampleRows | None) -> list[Tensor]:
        """The tokens and, if any row asks, the fields of `Logprobs`. Uses up `logits`.

        A batch with no features needs no `rows`.
        """
        alternatives = batch.max_logprobs
        logprobs = logits.float().log_softmax(-1) if alternatives >= 0 else None
        tokens = self.choose(logits, batch, rows) if rows else self._argmax(logits)
        if logprobs is None:
            return [tokens]
        return [tokens, *logprobs_of(tokens[:, None], logprobs, alternatives)]

    def choose(self, logits: Tensor, batch: SampleBatch, rows: SampleRows) -> Tensor:
        """A token for each row. Uses up `logits`."""
        scores = self.adjust(logits.float(), batch, rows)
        self._change_rows(scores, batch, rows, sampling.RANDOM, self._perturb)
        return scores.argmax(-1)

    def adjust(self, scores: Tensor, batch: SampleBatch, rows: SampleRows) -> Tensor:
        """Apply biases, bans, penalties and masks, in place."""
        self._bias_and_ban(scores, batch, rows)
        self._change_rows(scores, batch, rows, sampling.PENALTIES, self.penalties.apply)
        if (masks := self._masks(batch, scores.shape[1])) is not None:
            bits = masks[:, :, None] & self._upload(1 << np.arange(8, dtype=np.uint8))
            scores.masked_fill_(bits.flatten(1)[:, : scores.shape[1]] == 0, -torch.inf)
        return scores

    def _change_rows(
        self, scores: Tensor, batch: SampleBatch, rows: SampleRows, feature: int, change: Change
    ) -> None:
        """Make an in-place `change` to the rows with that feature, so that no others pay for it."""
        chosen = batch.rows_with(feature)
        if len(chosen) == len(batch):
            change(scores, batch, rows)
        elif len(chosen):
            index = self._upload(chosen)
            part = scores[index]
            change(part, batch.take(chosen), rows.take(index))
            scores[index] = part

    def _bias_and_ban(self, scores: Tensor, batch: SampleBatch, rows: SampleRows) -> None:
        """Apply the `SPARSE_FEATURES`."""
        if batch.features & sampling.LOGIT_BIAS:
            self._add_biases(scores, batch)
        if batch.features & sampling.MIN_TOKENS:
            self._ban_early_stops(scores, batch, rows)
        if batch.features & sampling.BAD_WORDS:
            ban_bad_words(self._upload, self.token_lists, scores, batch, rows.unseen)

    def _add_biases(self, scores: Tensor, batch: SampleBatch) -> None:
        if len(biased := batch.rows_with(sampling.LOGIT_BIAS)):
            cells, biases = self.token_lists.joined(_join_biases, batch, biased, scores.shape[1])
            scores.view(-1).index_add_(0, self._upload(cells), self._upload(biases))

    def _ban_early_stops(self, scores: Tensor, batch: SampleBatch, rows: SampleRows) -> None:
        tokens_short = batch.params["min_length"] - batch.positions
        if len(early := (batch.needs(sampling.MIN_TOKENS) & (tokens_short > 0)).nonzero()[0]):
            cells = self._upload(
                self.token_lists.joined(_join_stops, batch, early, scores.shape[1])
            )
            if rows.shifts is None:
                scores.view(-1).index_fill_(0, cells, -torch.inf)
            else:
                is_early = self._upload(tokens_short) > rows.shifts
                bans = scores.new_zeros(len(batch)).masked_fill_(is_early, -torch.inf)
                scores.view(-1).index_add_(0, cells, bans[cells // scores.shape[1]])

    def _masks(self, batch: SampleBatch, vocab_size: int) -> Tensor | None:
        return token_masks(self._upload, self.token_lists, batch, vocab_size)

    def _perturb(self, scores: Tensor, batch: SampleBatch, rows: SampleRows) -> None:
        """After this, the argmax is a sample."""
        assert rows.keys is not None
        scores /= self._column(batch.params["temperature"])
        if batch.params["min_p"].any():
            floor = scores.amax(-1, keepdim=True) + self._column(batch.params["min_p"]).log()
            scores.masked_fill_(scores < floor, -torch.inf)
        self._change_rows(scores, batch, rows, sampling.TRUNCATION, self._keep_top)
        scores += gumbel(rows.keys, scores.shape[1])

    def _keep_top(self, scores: Tensor, batch: SampleBatch, _: SampleRows) -> None:
        """Top-k, then top-p. They cut by value, so the order of equal scores does not matter."""
        vocab_size, top_k = scores.shape[1], batch.params["top_k"]
        top_k = np.where(top_k > 0, np.minimum(top_k, vocab_size), vocab_size)
        best = scores.topk(int(top_k.max())).values
        cut = torch.arange(best.shape[1], device=best.device) >= self._column(top_k)
        probabilities = best.masked_fill(cut, -torch.inf).softmax(-1)
        cut[:, 1:] |= probabilities.cumsum(-1)[:, :-1] >= self._column(batch.params["top_p"])
        floor = best.masked_fill_(cut, torch.inf).amin(-1, keepdim=True)
        scores.masked_fill_(scores < floor, -torch.inf)

    def _column(self, values: NDArray[Any]) -> Tensor:
        return self._upload(values.copy())[:, None]  # a field of the parameters is not contiguous


def _join_biases(
    lists: list[TokenLists], rows: Ints, shape: tuple[int, int]
) -> tuple[Ints, NDArray[np.float32]]:
    cells = cells_of([own.biased_tokens for own in lists], rows, shape[1])
    return cells, np.concatenate([own.biases for own in lists])


def _join_stops(lists: list[TokenLists], rows: Ints, shape: tuple[int, int]) -> Ints:
    return cells_of([own.stop_tokens for own in lists], rows, shape[1])
