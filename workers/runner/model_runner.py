"""Runs a step on the device: block copies, drafts, the forward pass, and what is read from it."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from msgspec.structs import replace

from workers.backends.attention import KVStore
from workers.backends.base import Backend, Executor
from workers.core.scheduler.step import (
    Chunk,
    LabelLogprobs,
    PromptLogprobs,
    Result,
    SampleRequest,
    Step,
    StepResult,
    TopKRequest,
)
from workers.core.scheduler.tree import ROOT, Tree
from workers.protocol.capacity import DRAFT, TARGET
from workers.protocol.requests import SamplingParams
from workers.runner.batch import Batch
from workers.runner.indices import upload_ints
from workers.runner.logits import Readout
from workers.runner.parallel.relay import Rows, copy_blocks
from workers.runner.proposers.draft_runner import DraftRunner
from workers.runner.slots import SlotBuffer

# For each kind of reading in a step, a function that waits for the results of that kind.
Readings = dict[type, Callable[[], Iterable[Result]]]


class TargetModel(NamedTuple):
    logits: Rows
    width: int  # of the final state
    store: KVStore
    execute: Executor  # its rows have the final state, and then what the proposer taps
    vocab_size: int


class ModelRunner:
    def __init__(self, target: TargetModel, proposer: DraftRunner, backend: Backend) -> None:
        self.pools = target.store.pools | proposer.pools
        self._target = target
        self._proposer = proposer
        self._backend = backend
        self._readout = Readout(target.logits, target.vocab_size, backend)
        self._none_drawn = upload_ints(backend.upload, [])
        self._last_drawn = SlotBuffer(self._none_drawn, backend.upload)

    @torch.inference_mode()
    def launch(self, step: Step) -> Callable[[], StepResult]:
        """Start the step. The result waits until its KV is written, and returns its readings."""
        chunks, draft_chunks = step.get(TARGET, []), step.get(DRAFT, [])
        copy_blocks(self.pools, chunks + draft_chunks)
        batch = Batch(chunks, self._last_drawn, self._backend.upload)
        self._proposer.propose(batch, draft_chunks)
        readings = self._run_target(batch, draft_chunks) if chunks else {}
        wait = self._backend.download([])

        def result() -> StepResult:
            wait()
            if len(readings) == 1:
                return [*next(iter(readings.values()))()]
            results = {kind: iter(read()) for kind, read in readings.items()}
            return [next(results[type(chunk.reading)]) for chunk in chunks if chunk.reading]

        return result

    @torch.inference_mode()
    def warm_up(self, tokens: int) -> None:
        """Compile and load every kernel now, so that no request waits for one."""
        for length in tokens, 1:
            self.launch({TARGET: [self._costly_chunk(length)]})()
        # A tree's mask may need a kernel with no window, which no layer has used so far.
        self.launch(
            {TARGET: [replace(self._target.store.scratch_chunk(3), tree=Tree((ROOT, ROOT)))]}
        )()
        self._proposer.warm_up()

    @torch.inference_mode()
    def run_worst_step(self, tokens: int, sequences: int, context: int) -> None:
        """As many tokens and draws as a step can have, and one token that sees a whole context."""
        store, streams = self._target.store, min(tokens, sequences) - 1
        chunks = [self._costly_chunk(1) for _ in range(streams)]
        for start in range(streams, tokens, context):
            chunks.append(self._costly_chunk(min(context, tokens - start)))
        last = store.scratch_chunk(context).part(context - 1, context, store.block_size)
        self.launch({TARGET: [*chunks, last]})()

    def _costly_chunk(self, length: int) -> Chunk:
        """It ends in a draw that needs every kernel of the sampler."""
        params = SamplingParams(
            temperature=1, top_p=0.9, min_p=0.1, presence_penalty=1, logit_bias={0: 1}, logprobs=1
        )
        draw = SampleRequest(params, 0, length, length, [0] * length)
        return replace(self._target.store.scratch_chunk(length), reading=draw)

    def _run_target(self, batch: Batch, draft_chunks: list[Chunk]) -> Readings:
        if len(batch.tokens) > len(batch.drawn_rows) and not self._proposer.taps:
            for chunk in batch.chunks:
                chunk.unread = chunk.rows_before_reading
        # Asked for first, so that the masks are made while the forward pass runs.
        is_guided = any(draw.guide for draw in batch.draws)
        inputs = self._backend.download([batch.tokens]) if is_guided else None
        states = self._target.execute(batch.chunks, batch.tokens)
        hidden, readout = states[:, : self._target.width], self._readout
        readings: Readings = {}
        drawn = self._none_drawn
        if batch.draws:
            drawn, readings[SampleRequest] = readout.draw(batch, hidden, inputs)
            if self._backend.steps_in_flight > 1:
                batch.keep(drawn)
        for kind, start in (
            (TopKRequest, readout.rank),
            (LabelLogprobs, readout.label),
            (PromptLogprobs, readout.echo),
        ):
            if own := [chunk for chunk in batch.others if isinstance(chunk.reading, kind)]:
                readings[kind] = start(batch, hidden, own)
        self._proposer.observe(batch, draft_chunks, states, drawn)
        return readings
