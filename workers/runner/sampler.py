"""Batched sampling in PyTorch: the reference for fused kernels. It never waits for the device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.backends.base import Backend
from workers.core.scheduler import sampling
from workers.core.scheduler.sampling import SampleBatch
from workers.runner.bad_words import ban_bad_words
from workers.runner.noise import gumbel, noise_keys
from workers.runner.penalties import Penalties


def logprobs_of(tokens: Tensor, logprobs: Tensor, alternatives: int) -> list[Tensor]:
    """The fields of `Logprobs`, for a row of `tokens` in each row of `logprobs`."""
    return [logprobs.gather(1, tokens), *logprobs.topk(min(alternatives, logprobs.shape[1]))]


def keys_of(batch: SampleBatch) -> NDArray[np.int32]:
    rows = zip(batch.requests.tolist(), batch.positions.tolist(), strict=True)
    return noise_keys([(request.params.seed, request.choice, at) for request, at in rows])


class Sampler:
    """Turns logits into tokens, by the columns of a `SampleBatch`.

    `inputs` are the step's tokens on the device, which the batch's `unseen` column points into.
    """

    def __init__(self, backend: Backend, penalties: Penalties) -> None:
        self.penalties = penalties
        self._upload, self._argmax = backend.upload, backend.argmax

    def sample(self, logits: Tensor, batch: SampleBatch, inputs: Tensor) -> list[Tensor]:
        """The tokens and, if any row asks, the fields of `Logprobs`. Uses up `logits`."""
        alternatives = batch.max_logprobs
        if alternatives < 0 and not batch.features:
            return [self._argmax(logits)]
        logprobs = logits.float().log_softmax(-1) if alternatives >= 0 else None
        tokens = self.choose(logits, batch, inputs)
        if logprobs is None:
            return [tokens]
        return [tokens, *logprobs_of(tokens[:, None], logprobs, alternatives)]

    def choose(self, logits: Tensor, batch: SampleBatch, inputs: Tensor) -> Tensor:
        """A token for each row. Uses up `logits`."""
        scores = self.adjust(logits.float(), batch, inputs)
        self._change_rows(scores, batch, sampling.RANDOM, self._perturb)
        return scores.argmax(-1)

    def adjust(self, scores: Tensor, batch: SampleBatch, inputs: Tensor) -> Tensor:
        """Apply biases, bans, penalties and masks, in place."""
        features, upload = batch.features, self._upload
        if features & (sampling.LOGIT_BIAS | sampling.MIN_TOKENS):
            self._add_biases(scores, batch)
        changes: dict[int, Callable[[Tensor, SampleBatch], None]] = {
            sampling.PENALTIES: lambda own, rows: self.penalties.apply(own, rows, inputs),
            sampling.GRAMMAR: self._apply_grammars,
            sampling.ALLOWED_TOKENS: self._keep_allowed,
            sampling.BAD_WORDS: lambda own, rows: ban_bad_words(own, rows, inputs, upload),
        }
        for feature, change in changes.items():
            if features & feature:
                self._change_rows(scores, batch, feature, change)
        return scores

    def _change_rows(
        self,
        scores: Tensor,
        batch: SampleBatch,
        feature: int,
        change: Callable[[Tensor, SampleBatch], None],
    ) -> None:
        """Make an in-place `change` to the rows with that feature, so that no others pay for it."""
        rows = batch.needs(feature).nonzero()[0]
        if len(rows) == len(batch):
            change(scores, batch)
        elif len(rows):
            index = self._upload(rows)
            part = scores[index]
            change(part, batch.take(rows))
            scores[index] = part

    def _add_biases(self, scores: Tensor, batch: SampleBatch) -> None:
        cells: list[int] = []
        biases: list[float] = []
        bans_stops = batch.positions < batch.params["min_length"]
        for row in batch.needs(sampling.LOGIT_BIAS | sampling.MIN_TOKENS).nonzero()[0].tolist():
            request = batch.requests[row]
            banned = request.stop_tokens if bans_stops[row] else ()
            by_token = request.params.logit_bias | dict.fromkeys(banned, -np.inf)
            cells += [row * scores.shape[1] + token for token in by_token]
            biases += by_token.values()
        index = self._upload(np.array(cells, np.int64))
        scores.view(-1).index_add_(0, index, self._upload(np.array(biases, np.float32)))

    def _apply_grammars(self, scores: Tensor, batch: SampleBatch) -> None:
        if batch.masks is not None:  # a draft model samples before there are any
            allow_all = b"\xff" * max(-(-scores.shape[1] // 8), *map(len, batch.masks))
            self._mask(scores, [mask or allow_all for mask in batch.masks])

    def _keep_allowed(self, scores: Tensor, batch: SampleBatch) -> None:
        self._mask(scores, [request.params.allowed_tokens for request in batch.requests])

    def _mask(self, scores: Tensor, masks: list[bytes]) -> None:
        packed = self._upload(np.stack([np.frombuffer(mask, np.uint8) for mask in masks]))
        bits = packed[:, :, None] & self._upload(1 << np.arange(8, dtype=np.uint8))
        scores.masked_fill_(bits.flatten(1)[:, : scores.shape[1]] == 0, -torch.inf)

    def _perturb(self, scores: Tensor, batch: SampleBatch) -> None:
        """After this, the argmax is a sample."""
        scores /= self._column(batch.params["temperature"])
        if batch.params["min_p"].any():
            floor = scores.amax(-1, keepdim=True) + self._column(batch.params["min_p"]).log()
            scores.masked_fill_(scores < floor, -torch.inf)
        self._change_rows(scores, batch, sampling.TRUNCATION, self._keep_top)
        scores += gumbel(self._upload(keys_of(batch)), scores.shape[1])

    def _keep_top(self, scores: Tensor, batch: SampleBatch) -> None:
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
