"""From the target's hidden states to a step's results, with few logits in memory at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.backends.base import Backend
from workers.backends.products import Linear
from workers.backends.row_graphs import RowGraphs
from workers.core.arrays import Ints
from workers.core.scheduler.sampling import SampleBatch
from workers.core.scheduler.step import LabelLogprobs, Logprobs, PromptLogprobs, SampleResult
from workers.protocol.requests import Sample
from workers.runner.device_tokens import DeviceTokens
from workers.runner.sample_rows import SampleRows, rows_on_device
from workers.runner.sampler import Sampler, logprobs_of
from workers.runner.sampling_pass import NO_LOGPROBS, SamplingPass

MAX_LOGITS_AT_ONCE = 1 << 25  # in float32, of which sampling and logprobs make several copies
GRAPH_ALTERNATIVES = NO_LOGPROBS, 0, 20


class LogitsProcessor:
    """Each method starts work on the device, and returns a function that waits for its result."""

    def __init__(
        self,
        head: Linear,
        like_states: Tensor,
        backend: Backend,
        graphs: RowGraphs,
        sampler: Sampler,
        tokens: DeviceTokens,
    ) -> None:
        self._head, self._sampler, self._tokens = head, sampler, tokens
        self._upload, self._download = backend.upload, backend.download
        vocab_size = sampler.penalties.counts.shape[1]
        # In sixteens, so that each part of the head's result is aligned as kernels expect.
        self._rows_at_once = max(1, MAX_LOGITS_AT_ONCE // vocab_size // 16) * 16
        self._most_head_rows = max(backend.max_num_seqs, graphs.most_rows)
        self._sample = SamplingPass(
            graphs, sampler, tokens, self._sample_states, (like_states,), GRAPH_ALTERNATIVES
        )

    def start_step(self) -> None:
        """Call it before a step's drafts, which have the same sampler."""
        self._sampler.token_lists.start_step()

    def sample(
        self, batch: SampleBatch, hidden: Tensor
    ) -> tuple[Tensor, Callable[[], SampleResult]]:
        """Also returns the sampled tokens on the device."""
        tensors = self._sample(batch, self._states_of(batch, hidden))
        wait = self._download(tensors)

        def result() -> SampleResult:
            tokens, *logprobs = _arrays(wait())
            return SampleResult(tokens[:, None], Logprobs(*logprobs) if logprobs else None)

        return tensors[0], result

    def top_k(self, batch: SampleBatch, hidden: Tensor) -> Callable[[], SampleResult]:
        """Each beam's best next tokens, under its biases and penalties."""
        alternatives = max(0, batch.max_logprobs)
        parts, count = [], int(batch.params["candidates"].max())
        rows = rows_on_device(self._tokens, batch)
        for part, logits in self._logits_in_parts(self._states_of(batch, hidden)):
            logprobs = logits.float().log_softmax(-1)
            scores = self._sampler.adjust(logprobs.clone(), batch.take(part), rows.take(part))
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
        slices = self._logits_of_rows(np.add(request.rows, first_row), hidden)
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
        for part, logits in self._logits_of_rows(rows, hidden):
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

    def _states_of(self, batch: SampleBatch, hidden: Tensor) -> Tensor:
        is_whole = len(batch) == hidden.shape[0]  # since its rows rise
        return hidden if is_whole else hidden[self._upload(batch.rows)]

    def _sample_states(
        self, batch: SampleBatch, rows: SampleRows | None, states: Tensor
    ) -> list[Tensor]:
        if states.shape[0] <= self._rows_at_once:
            return self._sampler.sample(self._head(states.contiguous()), batch, rows)
        return _joined(
            [
                self._sampler.sample(logits, batch.take(part), rows and rows.take(part))
                for part, logits in self._logits_in_parts(states)
            ]
        )

    def _logits_in_parts(self, states: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """The head's weights are read once for a decode step, however large the vocabulary."""
        size = self._rows_at_once
        logits = self._head(states.contiguous()) if len(states) <= self._most_head_rows else None
        for start in range(0, len(states), size):
            part = slice(start, start + size)
            yield part, self._head(states[part].contiguous()) if logits is None else logits[part]

    def _logits_of_rows(self, rows: Ints, hidden: Tensor) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, len(rows), self._rows_at_once):
            part = slice(start, start + self._rows_at_once)
            yield part, self._head(hidden[self._upload(rows[part])])


def _joined(parts: list[list[Tensor]]) -> list[Tensor]:
    return parts[0] if len(parts) == 1 else [torch.cat(own) for own in zip(*parts, strict=True)]


def _arrays(tensors: list[Tensor]) -> list[NDArray[Any]]:
    return [tensor.numpy() for tensor in tensors]
