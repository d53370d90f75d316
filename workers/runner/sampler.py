"""Batched sampling. It keeps no state, and never waits for the device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workers.backends.base import Backend
from workers.core.scheduler.step import SampleRequest
from workers.protocol.requests import Sample
from workers.runner.bad_words import ban_bad_words
from workers.runner.indices import upload_ints
from workers.runner.noise import gumbel, noise_keys


class Sampled(NamedTuple):
    """A row of tokens for each draw. The rest is empty if no draw asked for logprobs."""

    tokens: Tensor
    logprobs: Tensor
    likeliest_logprobs: Tensor
    likeliest: Tensor

    def samples(self, draws: list[SampleRequest]) -> list[list[Sample]]:
        if self.tokens.shape[1] == 1 and not len(self.logprobs):
            return [[Sample(token)] for token in self.tokens.view(-1).tolist()]
        tokens, logprobs, likeliest_logprobs, likeliest = (tensor.tolist() for tensor in self)
        rows = [list(map(Sample, row)) for row in tokens]
        for row, draw in enumerate(draws):
            if (count := draw.params.logprobs) is not None:
                others = tuple(zip(likeliest[row], likeliest_logprobs[row], strict=True))[:count]
                for sample, logprob in zip(rows[row], logprobs[row], strict=True):
                    sample.logprob, sample.alternatives = logprob, others
        return rows


def describe(tokens: Tensor, logprobs: Tensor, draws: list[SampleRequest]) -> Sampled:
    count = min(max(draw.params.logprobs or 0 for draw in draws), logprobs.shape[1])
    return Sampled(tokens, logprobs.gather(1, tokens), *logprobs.topk(count))


def _is_plain_argmax(draw: SampleRequest) -> bool:
    params = draw.params
    is_banning = draw.banned and draw.position < draw.banned_before
    is_masked = draw.mask or params.allowed_tokens
    is_adjusted = is_banning or is_masked or params.logit_bias or params.reads_history
    return not (is_adjusted or params.temperature) and params.logprobs is None


class Sampler:
    """`inputs` are the step's tokens, which the draws' `unseen` point into."""

    def __init__(self, backend: Backend) -> None:
        self._upload, self._argmax = backend.upload, backend.argmax

    def sample(self, logits: Tensor, draws: list[SampleRequest], inputs: Tensor) -> Sampled:
        """One token for each draw. `logits` is used up."""
        logprobs = None
        if all(map(_is_plain_argmax, draws)):
            tokens = self._argmax(logits)[:, None]
        else:
            scores = logits.float()
            if any(draw.params.logprobs is not None for draw in draws):
                logprobs = scores.log_softmax(-1)
            tokens = self.choose(scores, draws, inputs)[:, None]
        if logprobs is None:
            return Sampled(tokens, *[tokens[:0]] * 3)
        return describe(tokens, logprobs, draws)

    def choose(self, scores: Tensor, draws: list[SampleRequest], inputs: Tensor) -> Tensor:
        self.adjust(scores, draws, inputs)
        if rows := [row for row, draw in enumerate(draws) if draw.params.temperature > 0]:
            self._update(scores, draws, rows, self._perturb)
        return scores.argmax(-1)

    def adjust(self, scores: Tensor, draws: list[SampleRequest], inputs: Tensor) -> Tensor:
        """Apply biases, bans, penalties and masks, in place."""
        self._add_biases(scores, draws)
        if rows := [row for row, draw in enumerate(draws) if draw.params.has_penalties]:
            self._update(scores, draws, rows, lambda s, d: self._penalise(s, d, inputs))
        if rows := [row for row, draw in enumerate(draws) if draw.mask]:
            self._update(scores, draws, rows, lambda s, own: self._mask(s, [d.mask for d in own]))
        if rows := [row for row, draw in enumerate(draws) if draw.params.allowed_tokens]:
            self._update(scores, draws, rows, self._keep_allowed)
        if rows := [row for row, draw in enumerate(draws) if draw.params.bad_words]:
            self._update(
                scores, draws, rows, lambda s, d: ban_bad_words(s, d, inputs, self._upload)
            )
        return scores

    def _update(
        self,
        scores: Tensor,
        draws: list[SampleRequest],
        rows: list[int],
        change: Callable[[Tensor, list[SampleRequest]], object],
    ) -> None:
        """Make an in-place `change` to these rows alone, so that the others do not pay for it."""
        if len(rows) == len(draws):
            change(scores, draws)
        else:
            index = self._ints(rows)
            part = scores[index]
            change(part, [draws[row] for row in rows])
            scores[index] = part

    def _add_biases(self, scores: Tensor, draws: list[SampleRequest]) -> None:
        cells: list[int] = []
        biases: list[float] = []
        for row, draw in enumerate(draws):
            banned = draw.banned if draw.position < draw.banned_before else ()
            if draw.params.logit_bias or banned:
                by_token = draw.params.logit_bias | dict.fromkeys(banned, -np.inf)
                cells += [row * scores.shape[1] + token for token in by_token]
                biases += by_token.values()
        if cells:
            scores.view(-1).index_add_(0, self._ints(cells), self._column(biases)[:, 0])

    def _penalise(self, scores: Tensor, draws: list[SampleRequest], inputs: Tensor) -> None:
        """Repetition looks at the prompt and the output; frequency and presence at the output."""
        in_prompt = self._count([d.history[: d.prompt_tokens] for d in draws], scores)
        in_output = self._count([d.history[d.prompt_tokens :] for d in draws], scores)
        if unseen := [(row, index) for row, draw in enumerate(draws) for index in draw.unseen]:
            rows, indices = self._upload(np.array(unseen, np.int64)).unbind(1)
            cells = rows * scores.shape[1] + inputs[indices]
            in_output.view(-1).index_add_(0, cells, scores.new_ones(len(cells)))
        repetition = self._column([d.params.repetition_penalty for d in draws])
        factor = torch.where(in_prompt.add_(in_output) > 0, repetition, 1.0)
        scores.copy_(torch.where(scores > 0, scores / factor, scores * factor))
        scores -= in_output * self._column([d.params.frequency_penalty for d in draws])
        scores -= in_output.sign_() * self._column([d.params.presence_penalty for d in draws])

    def _keep_allowed(self, scores: Tensor, draws: list[SampleRequest]) -> None:
        self._mask(scores, [draw.params.allowed_tokens for draw in draws])

    def _mask(self, scores: Tensor, masks: list[bytes]) -> None:
        packed = self._upload(np.stack([np.frombuffer(mask, np.uint8) for mask in masks]))
        bits = packed[:, :, None] & self._upload(1 << np.arange(8, dtype=np.uint8))
        scores.masked_fill_(bits.flatten(1)[:, : scores.shape[1]] == 0, -torch.inf)

    def _perturb(self, scores: Tensor, draws: list[SampleRequest]) -> None:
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

    def _keep_top(self, scores: Tensor, draws: list[SampleRequest]) -> None:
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

    def _count(self, token_lists: list[Sequence[int]], like: Tensor) -> Tensor:
        width = like.shape[1]
        rows = [np.array(tokens, np.int64) + row * width for row, tokens in enumerate(token_lists)]
        cells = self._upload(np.concatenate(rows))
        return (
            like.new_zeros(like.numel())
            .index_add_(0, cells, like.new_ones(len(cells)))
            .view_as(like)
        )

    def _ints(self, values: list[int]) -> Tensor:
        return upload_ints(self._upload, values)

    def _column(self, values: list[Any]) -> Tensor:
        return self._upload(np.array(values, dtype=np.float32))[:, None]
