"""Compares a sampler with the PyTorch reference, on a seeded batch with every mix of options."""

import random
from collections.abc import Callable

import numpy as np
import torch

from workers.backends.base import Backend
from workers.core.scheduler.sampling import PARAMS_DTYPE, PENALTIES, SampleBatch, SampleRequest
from workers.core.scheduler.step import CountUpdate
from workers.protocol.requests import SamplingParams
from workers.runner.penalties import Penalties
from workers.runner.sampler import Sampler

ROWS, VOCAB_SIZE = 64, 1003  # which ends inside any kernel's last piece
HISTORY = 40  # tokens of each row's output


def mismatched_rows(
    backend: Backend,
    new_sampler: Callable[[Penalties], Sampler],
    seed: int = 0,
    rows: int = ROWS,
    vocab_size: int = VOCAB_SIZE,
) -> tuple[int, int]:
    """How many rows get another token than the reference gives, and how many there are."""
    rng, draws = random.Random(seed), np.random.default_rng(seed)
    values = draws.normal(size=(rows, vocab_size)) * draws.choice([0.1, 1, 4], (rows, 1))
    # The likeliest tokens have come before, so that the penalties matter.
    history = np.argsort(-values)[:, draws.integers(0, HISTORY // 2, HISTORY)]
    penalties, indices = Penalties(backend, rows, vocab_size), np.arange(rows)
    prompts = [([row], history[row, :4].tolist()) for row in range(rows)]
    counted = history[:, 4:-2]
    penalties.update(CountUpdate(prompts, indices.repeat(counted.shape[1]), counted.ravel()))
    batch = _batch([SampleRequest(_random_params(rng, vocab_size), 0, [], 4) for _ in indices])
    inputs = backend.upload(history[:, -2:].ravel())
    unseen = np.arange(2 * rows).reshape(rows, 2)
    unseen[::3, 0] = -1
    batch.unseen = unseen
    logits = backend.upload(values.astype(np.float32)).to(backend.dtype)
    samplers = Sampler(backend, penalties), new_sampler(penalties)
    expected, ours = (sampler.choose(logits.clone(), batch, inputs) for sampler in samplers)
    return int(torch.count_nonzero(expected != ours)), rows


def _random_params(rng: random.Random, vocab_size: int) -> SamplingParams:
    def often(value: float, otherwise: float) -> float:
        return value if rng.random() < 0.5 else otherwise

    return SamplingParams(
        temperature=rng.choice([0, 0.3, 1, 1, 3]),
        top_k=rng.choice([None, None, 1, 5, 50, 2 * vocab_size]),
        top_p=often(rng.random(), 1),
        min_p=often(rng.random() / 4, 0),
        repetition_penalty=often(rng.uniform(0.5, 2), 1),
        frequency_penalty=often(rng.uniform(-1, 1), 0),
        presence_penalty=often(rng.uniform(-2, 2), 0),
        logit_bias={rng.randrange(vocab_size): 5.0} if rng.random() < 0.2 else {},
        seed=rng.getrandbits(64),
        allowed_tokens=rng.randbytes(-(-vocab_size // 8)) if rng.random() < 0.3 else b"",
    )


def _batch(requests: list[SampleRequest]) -> SampleBatch:
    rows, params = np.arange(len(requests)), np.array([r.record() for r in requests], PARAMS_DTYPE)
    params["count_row"] = np.where(params["features"] & PENALTIES, rows, -1)
    features = int(np.bitwise_or.reduce(params["features"]))
    return SampleBatch(rows, rows, rows, rows + HISTORY, params, np.array(requests), features, -1)
