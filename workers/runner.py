"""Runs a step on the device: block copies, the forward pass and sampling."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from workers.backends.attention import KVStore
from workers.backends.base import Backend, Executor
from workers.cache.capacity import TARGET
from workers.decoding.sampler import Drawn, Sampler
from workers.models.base import Model
from workers.request import SamplingParams
from workers.scheduling.step import Chunk, Draw, Step, StepResult

MAX_LOGITS_AT_ONCE = 1 << 25


class Runner:
    def __init__(
        self, model: Model, execute: Executor, store: KVStore, backend: Backend, vocab_size: int
    ) -> None:
        self.store = store
        self._model = model
        self._execute = execute
        self._backend = backend
        self._sampler = Sampler(backend.upload)
        self._rows_at_once = max(1, MAX_LOGITS_AT_ONCE // vocab_size)
        self._last_drawn = self._ints([])

    @torch.inference_mode()
    def launch(self, step: Step) -> Callable[[], StepResult]:
        """Start the step. The result waits until its KV is written, and returns its tokens."""
        chunks = step[TARGET]
        for chunk in chunks:
            for pool, source, destination in chunk.copies:
                self.store.pools[pool][destination] = self.store.pools[pool][source]
        last_rows = np.cumsum([chunk.end - chunk.start for chunk in chunks]) - 1
        tokens = self._input_tokens(chunks, last_rows.tolist())
        hidden = self._execute(chunks, tokens)

        draws = [chunk.draw for chunk in chunks if chunk.draw]
        rows = self._ints([row for row, chunk in zip(last_rows, chunks, strict=True) if chunk.draw])
        slices = [
            slice(i, i + self._rows_at_once) for i in range(0, len(draws), self._rows_at_once)
        ]
        drawn = [
            self._sampler.sample(self._model.logits(hidden[rows[s]]), draws[s], tokens[rows[s]])
            for s in slices
        ]
        if drawn:
            self._last_drawn = torch.cat([part.tokens for part in drawn])
        wait = self._backend.download([tensor for part in drawn for tensor in part])

        def result() -> StepResult:
            on_host = iter(wait())
            parts = [(Drawn(*(next(on_host) for _ in Drawn._fields)), draws[s]) for s in slices]
            return [[sample] for part, its_draws in parts for sample in part.samples(its_draws)]

        return result

    def warm_up(self, tokens: int) -> None:
        """Compile and load every kernel now, so that no request waits for one."""
        params = SamplingParams(
            temperature=1, top_p=0.9, min_p=0.1, presence_penalty=1, logit_bias={0: 1}, logprobs=1
        )
        for length in tokens, 1:
            draw = Draw(params, 0, length, length, [0] * length, frozenset())
            self.launch({TARGET: [replace(self.store.scratch_chunk(length), draw=draw)]})()

    def _input_tokens(self, chunks: list[Chunk], last_rows: list[int]) -> Tensor:
        known: list[int] = []
        rows, earlier_draws = [], []
        for chunk, last_row in zip(chunks, last_rows, strict=True):
            known += chunk.tokens
            if chunk.carried_from is not None:
                known.append(0)
                rows.append(last_row)
                earlier_draws.append(chunk.carried_from)
        tokens = self._ints(known)
        if rows:
            tokens[self._ints(rows)] = self._last_drawn[self._ints(earlier_draws)]
        return tokens

    def _ints(self, values: list[int]) -> Tensor:
        return self._backend.upload(np.array(values, dtype=np.int64))
