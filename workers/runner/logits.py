"""From the target's hidden states to a step's results, with few logits in memory at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.backends.base import Backend
from workers.core.arrays import Ints
from workers.core.scheduler.sampling import SampleBatch
from workers.core.scheduler.step import LabelLogprobs, Logprobs, PromptLogprobs, SampleResult
from workers.protocol.requests import Sample
from workers.runner.sampler import Sampler, logprobs_of

MAX_LOGITS_AT_ONCE = 1 << 25  # in float32, of which sampling and logprobs make several copies


class LogitsProcessor:
    """Each method starts work on the device, and returns a function that waits for its result."""

    def __init__(
        self, head: Callable[[Tensor], Tensor], vocab_size: int, backend: Backend, sampler: Sampler
    ) -> None:
        self._head, self._sampler = head, sampler
        self._upload, self._download = backend.upload, backend.download
        # In sixteens, so that each part of the head's result is aligned as kernels expect.
        self._rows_at_once = max(1, MAX_LOGITS_AT_ONCE // vocab_size // 16) * 16
        self._max_num_seqs = backend.max_num_seqs

    def sample(
        self, batch: SampleBatch, hidden: Tensor, inputs: Tensor
    ) -> tuple[Tensor, Callable[[], SampleResult]]:
        """Also returns the sampled tokens on the device."""
        parts = [
            self._sampler.sample(logits, own, inputs)
            for own, logits in self._logits_of_batch(batch, hidden)
        ]
        tensors = _joined(parts)
        wait = self._download(tensors)

        def result() -> SampleResult:
            tokens, *logprobs = _arrays(wait())
            return SampleResult(tokens[:, None], Logprobs(*logprobs) if logprobs else None)

        return tensors[0], result

    def top_k(
        self, batch: SampleBatch, hidden: Tensor, inputs: Tensor
    ) -> Callable[[], SampleResult]:
        """Each beam's best next tokens, under its biases and penalties."""
        alternatives = max(0, batch.max_logprobs)
        parts, count = [], int(batch.params["candidates"].max())
        for own, logits in self._logits_of_batch(batch, hidden):
            logprobs = logits.float().log_softmax(-1)
            scores = self._sampler.adjust(logprobs.clone(), own, inputs)
            best = scores.topk(min(count, scores.shape[1]))
            parts.append(
                [best.values, best.indices, *logprobs_of(best.indices, logprobs, alternatives)]
            )
        wait = self._download(_joined(parts))

        def result() -> SampleResult:
            scores, tokens, *logprobs = _arrays(wait())
            return SampleResult(tokens, Logprobs(*logprobs), scores)

        return result

    def label_logprobs(
        self, request: LabelLogprobs, hidden: Tensor, first_row: int
    ) -> Callable[[], list[Sample]]:
        labels = request.labels
        index = self._upload(np.array(labels, np.int64))
        slices = self._logits_of_rows(np.add(request.rows, first_row), hidden, self._rows_at_once)
        logprobs = torch.cat([logits.float().log_softmax(-1)[:, index] for _, logits in slices])
        wait = self._download([logprobs])
        return lambda: [
            Sample(0, None, tuple(zip(labels, row, strict=True))) for row in wait()[0].tolist()
        ]

    def prompt_logprobs(
        self, request: PromptLogprobs, hidden: Tensor, end_row: int
    ) -> Callable[[], list[Sample]]:
        tokens, parts = self._upload(np.array(request.tokens, np.int64))[:, None], []
        rows = np.arange(end_row - len(tokens), end_row)
        for part, logits in self._logits_of_rows(rows, hidden, self._rows_at_once):
            logprobs = logits.float().log_softmax(-1)
            own = logprobs.gather(1, tokens[part])
            best = logprobs.topk(min(request.alternatives, logits.shape[1]))
            parts.append([own[:, 0], (logprobs > own).sum(-1) + 1, best.indices, best.values])
        wait = self._download(_joined(parts))

        def result() -> list[Sample]:
            rows = zip(request.tokens, *map(Tensor.tolist, wait()), strict=True)
            return [
                Sample(token, logprob, tuple(zip(*best, strict=True)), rank)
                for token, logprob, rank, *best in rows
            ]

        return result

    def _logits_of_batch(
        self, batch: SampleBatch, hidden: Tensor
    ) -> Iterator[tuple[SampleBatch, Tensor]]:
        """The head's weights are read once for a decode step, however large the vocabulary."""
        size = self._rows_at_once
        head_rows = len(batch) if len(batch) <= self._max_num_seqs else size
        for rows, logits in self._logits_of_rows(batch.rows, hidden, head_rows):
            if len(batch) <= size:
                yield batch, logits
                return
            for start in range(0, len(logits), size):
                part = logits[start : start + size]
                first = rows.start + start
                yield batch.take(slice(first, first + len(part))), part

    def _logits_of_rows(
        self, rows: Ints, hidden: Tensor, size: int
    ) -> Iterator[tuple[slice, Tensor]]:
        if len(rows) == hidden.shape[0] <= size:  # they rise, so these are all
            yield slice(0, size), self._head(hidden.contiguous())
            return
        for start in range(0, len(rows), size):
            part = slice(start, start + size)
            yield part, self._head(hidden[self._upload(rows[part])])


def _joined(parts: list[list[Tensor]]) -> list[Tensor]:
    return parts[0] if len(parts) == 1 else [torch.cat(own) for own in zip(*parts, strict=True)]


def _arrays(tensors: list[Tensor]) -> list[NDArray[Any]]:
    return [tensor.numpy() for tensor in tensors]
