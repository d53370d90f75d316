"""Sampling with a back end's fused kernel, once that has agreed with the PyTorch reference."""

from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from workers.backends.base import Backend
from workers.backends.sampling import FusedInputs, FusedSample
from workers.backends.self_check import kernel_problem
from workers.core.scheduler import sampling
from workers.core.scheduler.sampling import SampleBatch
from workers.runner.bad_words import ban_bad_words
from workers.runner.penalties import Penalties
from workers.runner.sampler import Sampler, keys_of
from workers.runner.sampler_check import mismatched_rows

CHECKED_ROWS = 24
_SPARSE = sampling.LOGIT_BIAS | sampling.MIN_TOKENS | sampling.BAD_WORDS


class FusedSampler(Sampler):
    """Adds the few biases and bans with PyTorch, and leaves whole rows to one kernel."""

    def __init__(self, backend: Backend, penalties: Penalties, kernel: FusedSample) -> None:
        super().__init__(backend, penalties)
        self._kernel = kernel

    def choose(self, logits: Tensor, batch: SampleBatch, inputs: Tensor) -> Tensor:
        features, upload = batch.features, self._upload
        if features & _SPARSE:
            logits = logits.float()
            if features & (sampling.LOGIT_BIAS | sampling.MIN_TOKENS):
                self._add_biases(logits, batch)
            self._change_rows(
                logits,
                batch,
                sampling.BAD_WORDS,
                lambda x, own: ban_bad_words(x, own, inputs, upload),
            )
        has_unseen = features & sampling.PENALTIES and batch.unseen is not None
        unseen = np.ascontiguousarray(batch.unseen, np.int64) if has_unseen else None
        keys = keys_of(batch) if features & sampling.RANDOM else None
        masks = _masks(batch, logits.shape[1])
        return self._kernel(
            logits, FusedInputs(batch.params, keys, self.penalties.counts, inputs, unseen, masks)
        )


def sampler_for(backend: Backend, max_num_seqs: int, vocab_size: int) -> Sampler:
    """The back end's fused sampler, if it has one that passes its check on this device."""
    penalties = Penalties(backend, max_num_seqs, vocab_size)
    if not check_fused_sampler(backend, vocab_size) and (kernel := backend.fused_sample()):
        return FusedSampler(backend, penalties, kernel)
    return Sampler(backend, penalties)


def check_fused_sampler(backend: Backend, vocab_size: int) -> str | None:
    """What is wrong with the back end's kernel, if anything. It also compiles each variant."""

    def count_wrong_rows() -> int:
        if not (kernel := backend.fused_sample()):
            return 0
        new_sampler = partial(FusedSampler, backend, kernel=kernel)
        return mismatched_rows(backend, new_sampler, CHECKED_ROWS, vocab_size)

    return kernel_problem("the fused sampler", count_wrong_rows)


def _masks(batch: SampleBatch, vocab_size: int) -> NDArray[np.uint8] | None:
    """For each row, the tokens that both its grammar and its `allowed_tokens` leave."""
    if batch.masks is None and not batch.features & sampling.ALLOWED_TOKENS:
        return None
    masks = np.full((len(batch), -(-vocab_size // 8)), 0xFF, np.uint8)
    for row in batch.needs(sampling.GRAMMAR | sampling.ALLOWED_TOKENS).nonzero()[0].tolist():
        of_grammar = b"" if batch.masks is None else batch.masks[row]
        for mask in of_grammar, batch.requests[row].params.allowed_tokens:
            if mask:
                masks[row] &= np.frombuffer(mask, np.uint8, masks.shape[1])
    return masks
