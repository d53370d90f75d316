"""From the target's hidden states to each chunk's result, with few logits in memory at a time."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import cast

import torch
from torch import Tensor

from workers.backends.base import Backend
from workers.core.scheduler.step import (
    Candidate,
    Chunk,
    LabelLogprobs,
    PromptLogprobs,
    SampleRequest,
    SampleResult,
    TopKRequest,
)
from workers.protocol.requests import Sample
from workers.runner.batch import Batch
from workers.runner.sampler import Sampled, Sampler, describe

MAX_LOGITS_AT_ONCE = 1 << 25


class Readout:
    """Each method starts work on the device, and returns a function that waits for its result."""

    def __init__(
        self, logits: Callable[[Tensor], Tensor], vocab_size: int, backend: Backend
    ) -> None:
        self._logits = logits
        self._download = backend.download
        self._sampler = Sampler(backend)
        self._rows_at_once = max(1, MAX_LOGITS_AT_ONCE // vocab_size)

    def draw(
        self, batch: Batch, hidden: Tensor, inputs: Callable[[], list[Tensor]] | None
    ) -> tuple[Tensor, Callable[[], list[SampleResult]]]:
        """Every draw of the batch. The tensor has the token drawn at each of its `drawn_rows`.

        If any draw has a guide, `inputs` waits for the batch's tokens.
        """
        draws, draft_rows = _with_drafts(batch) if batch.has_drafts else (batch.draws, [])
        if inputs:
            _fetch_masks(batch, draws, inputs()[0].tolist())
        parts = [
            (self._sampler.sample(logits, draws[part], batch.tokens), draws[part])
            for part, logits in self._slices(batch, hidden, batch.drawn_rows)
        ]
        waits = [(self._download(list(sampled)), its_draws) for sampled, its_draws in parts]
        wait = self._download([batch.tokens[batch.ints(draft_rows)]] if draft_rows else [])

        def result() -> list[SampleResult]:
            rows = chain.from_iterable(Sampled(*wait()).samples(own) for wait, own in waits)
            if not draft_rows:
                return list(map(SampleResult, rows))
            samples, drafts = chain.from_iterable(rows), iter(wait()[0].tolist())
            counts = (len(draw.drafts) for draw in batch.draws)
            return [SampleResult([*islice(samples, n + 1)], [*islice(drafts, n)]) for n in counts]

        drawn = [sampled.tokens for sampled, _ in parts]
        return (torch.cat(drawn) if len(drawn) > 1 else drawn[0]).view(-1), result

    def rank(
        self, batch: Batch, hidden: Tensor, chunks: list[Chunk]
    ) -> Callable[[], Iterator[list[Candidate]]]:
        parts = []
        for part, logits in self._slices(batch, hidden, [batch.rows[c][-1] for c in chunks]):
            rankings = [cast(TopKRequest, chunk.reading) for chunk in chunks[part]]
            draws, logprobs = [draw for draw, _ in rankings], logits.float().log_softmax(-1)
            scores = self._sampler.adjust(logprobs.clone(), draws, batch.tokens)
            best = scores.topk(min(max(count for _, count in rankings), scores.shape[1]))
            sampled = describe(best.indices, logprobs, draws)
            parts.append((self._download([best.values, *sampled]), rankings))

        def result() -> Iterator[list[Candidate]]:
            for wait, rankings in parts:
                scores, *sampled = wait()
                rows = Sampled(*sampled).samples([draw for draw, _ in rankings])
                for (_, count), own, samples in zip(rankings, scores.tolist(), rows, strict=True):
                    yield list(map(Candidate, own[:count], samples))

        return result

    def label(
        self, batch: Batch, hidden: Tensor, chunks: list[Chunk]
    ) -> Callable[[], list[list[Sample]]]:
        parts = []
        for chunk in chunks:
            rows, labels = cast(LabelLogprobs, chunk.reading)
            slices = self._slices(batch, hidden, [batch.rows[chunk][row] for row in rows])
            index = batch.ints(labels)
            logprobs = torch.cat([logits.float().log_softmax(-1)[:, index] for _, logits in slices])
            parts.append((self._download([logprobs]), labels))
        return lambda: [
            [Sample(0, None, tuple(zip(labels, row, strict=True))) for row in wait()[0].tolist()]
            for wait, labels in parts
        ]

    def echo(
        self, batch: Batch, hidden: Tensor, chunks: list[Chunk]
    ) -> Callable[[], list[list[Sample]]]:
        readings = [cast(PromptLogprobs, chunk.reading) for chunk in chunks]
        rows = [row for c in chunks for row in batch.rows[c][c.rows_before_reading :]]
        tokens = batch.ints([token for reading in readings for token in reading.tokens])[:, None]
        most, waits = max(reading.alternatives for reading in readings), []
        for part, logits in self._slices(batch, hidden, rows):
            logprobs = logits.float().log_softmax(-1)
            own, best = logprobs.gather(1, tokens[part]), logprobs.topk(min(most, logits.shape[1]))
            ranks = (logprobs > own).sum(-1) + 1
            waits.append(self._download([own[:, 0], ranks, best.indices, best.values]))

        def result() -> list[list[Sample]]:
            read = (row for wait in waits for row in zip(*map(Tensor.tolist, wait()), strict=True))
            return [
                [
                    Sample(token, logprob, tuple(zip(*best, strict=True))[:count], rank)
                    for token, (logprob, rank, *best) in zip(own, read, strict=False)
                ]
                for own, count in readings
            ]

        return result

    def _slices(
        self, batch: Batch, hidden: Tensor, rows: list[int]
    ) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, len(rows), self._rows_at_once):
            part = slice(start, start + self._rows_at_once)
            # The rows rise, so as many as there are is all of them.
            own = hidden[part] if len(rows) == len(hidden) else hidden[batch.ints(rows[part])]
            yield part, self._logits(own.contiguous())


def _fetch_masks(batch: Batch, draws: list[SampleRequest], tokens: list[int]) -> None:
    """Give each guided draw its mask. A sequence that lacks any of its masks draws in vain."""
    requests = [
        (draw, draw.guide.request_mask([tokens[row] for row in draw.unseen]))
        for draw in draws
        if draw.guide
    ]
    late = set()
    for draw, wait in requests:
        if (mask := wait()) is None:
            late.add(draw.guide)
        draw.mask = mask or b""
    for draw in batch.draws if late else ():
        draw.is_void = draw.guide in late


def _with_drafts(batch: Batch) -> tuple[list[SampleRequest], list[int]]:
    """A draw for each of the batch's `drawn_rows`, and those of the rows that hold a draft."""
    draws, draft_rows = [], list[int]()
    for drawing in batch.drawings.values():
        tree = drawing.draw.drafts
        draws += [drawing.draw, *(drawing.after(tree.path_to(node)) for node in range(len(tree)))]
        draft_rows += drawing.rows[1:]
    return draws, draft_rows
