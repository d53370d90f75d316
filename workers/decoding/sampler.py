"""Batched sampling. It keeps no state, and never waits for the device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workers.backends.attention import Upload
from workers.decoding.noise import gumbel, noise_keys
from workers.request import Sample
from workers.scheduling.step import Draw


class Drawn(NamedTuple):
    """One row for each draw. The last two are empty if no draw asked for logprobs."""

    tokens: Tensor
    ids: Tensor  # the token drawn, then the likeliest ones
    logprobs: Tensor

    def samples(self, draws: list[Draw]) -> list[Sample]:
        tokens, ids, logprobs = (tensor.tolist() for tensor in self)
        samples = [Sample(token) for token in tokens]
        for row, (draw, sample) in enumerate(zip(draws, samples, strict=True)):
            if (count := draw.params.logprobs) is not None:
                sample.logprob = logprobs[row][0]
                sample.alternatives = tuple(zip(ids[row], logprobs[row], strict=True))[
                    1 : count + 1
                ]
        return samples


class Sampler:
    def __init__(self, upload: Upload) -> None:
        self._upload = upload

    def sample(self, logits: Tensor, draws: list[Draw], last_tokens: Tensor) -> Drawn:
        """`last_tokens` precede the draws; the host may not know them yet. `logits` is used up."""
        scores = logits.float()
        counts = [draw.params.logprobs for draw in draws if draw.params.logprobs is not None]
        logprobs = scores.log_softmax(-1) if counts else None
        self._add_biases(scores, draws)
        if rows := [row for row, draw in enumerate(draws) if draw.params.has_penalties]:
            last = last_tokens[self._ints(rows)]
            self._update(scores, draws, rows, lambda s, d: self._penalise(s, d, last))
        if rows := [row for row, draw in enumerate(draws) if draw.params.temperature > 0]:
            self._update(scores, draws, rows, self._perturb)
        tokens = scores.argmax(-1)
        if logprobs is None:
            return Drawn(tokens, tokens[:0], tokens[:0])
        likeliest = logprobs.topk(min(max(counts), scores.shape[1])).indices
        ids = torch.cat([tokens[:, None], likeliest], dim=1)
        return Drawn(tokens, ids, logprobs.gather(1, ids))

    def _update(
        self,
        scores: Tensor,
        draws: list[Draw],
        rows: list[int],
        change: Callable[[Tensor, list[Draw]], object],
    ) -> None:
        """Make an in-place `change` to these rows alone, so that the others do not pay for it."""
        if len(rows) == len(draws):
            change(scores, draws)
        else:
            index = self._ints(rows)
            part = scores[index]
            change(part, [draws[row] for row in rows])
            scores[index] = part

    def _add_biases(self, scores: Tensor, draws: list[Draw]) -> None:
        cells: list[int] = []
        biases: list[float] = []
        for row, draw in enumerate(draws):
            if draw.params.logit_bias or draw.banned:
                by_token = draw.params.logit_bias | dict.fromkeys(draw.banned, -np.inf)
                cells += [row * scores.shape[1] + token for token in by_token]
                biases += by_token.values()
        if cells:
            scores.view(-1).index_add_(0, self._ints(cells), self._column(biases)[:, 0])

    def _penalise(self, scores: Tensor, draws: list[Draw], last_tokens: Tensor) -> None:
        """Repetition looks at the prompt and the output; frequency and presence at the output."""
        in_prompt = self._count([d.history[: d.prompt_tokens] for d in draws], scores)
        in_output = self._count(
            [d.history[d.prompt_tokens : d.position - 1] for d in draws], scores
        )
        last_is_output = self._column([d.position > d.prompt_tokens for d in draws])
        in_output.scatter_add_(1, last_tokens[:, None], last_is_output)
        repetition = self._column([d.params.repetition_penalty for d in draws])
        factor = torch.where(in_prompt.add_(in_output) > 0, repetition, 1.0)
        scores.copy_(torch.where(scores > 0, scores / factor, scores * factor))
        scores -= in_output * self._column([d.params.frequency_penalty for d in draws])
        scores -= in_output.sign_() * self._column([d.params.presence_penalty for d in draws])

    def _perturb(self, scores: Tensor, draws: list[Draw]) -> None:
        """After this, the argmax is a sample."""
        scores /= self._column([d.params.temperature for d in draws])
        if any(d.params.min_p for d in draws):
            floor = (
                scores.amax(-1, keepdim=True) + self._column([d.params.min_p for d in draws]).log()
            )
            scores.masked_fill_(scores < floor, -torch.inf)
        if rows := [row for row, d in enumerate(draws) if d.params.top_k or d.params.top_p < 1]:
            self._update(scores, draws, rows, self._keep_top)
        keys = noise_keys([(d.params.seed, d.choice, d.position) for d in draws])
        scores += gumbel(self._upload(keys), scores.shape[1])

    def _keep_top(self, scores: Tensor, draws: list[Draw]) -> None:
        """Top-k, then top-p. They cut by value, so the order of equal scores does not matter."""
        vocab_size = scores.shape[1]
        top_k = [min(d.params.top_k or vocab_size, vocab_size) for d in draws]
        best = scores.topk(max(top_k)).values
        cut = torch.arange(best.shape[1], device=best.device) >= self._ints(top_k)[:, None]
        probabilities = best.masked_fill(cut, -torch.inf).softmax(-1)
        top_p = self._column([d.params.top_p if d.params.top_p < 1 else np.inf for d in draws])
        cut[:, 1:] |= probabilities.cumsum(-1)[:, :-1] >= top_p
        floor = best.masked_fill_(cut, torch.inf).amin(-1, keepdim=True)
        scores.masked_fill_(scores < floor, -torch.inf)

    def _count(self, token_lists: list[list[int]], like: Tensor) -> Tensor:
        width = like.shape[1]
        rows = [np.array(tokens, np.int64) + row * width for row, tokens in enumerate(token_lists)]
        cells = self._upload(np.concatenate(rows))
        return (
            like.new_zeros(like.numel())
            .index_add_(0, cells, like.new_ones(len(cells)))
            .view_as(like)
        )

    def _ints(self, values: list[int]) -> Tensor:
        return self._upload(np.array(values, dtype=np.int64))

    def _column(self, values: list[Any]) -> Tensor:
        return self._upload(np.array(values, dtype=np.float32))[:, None]
