"""Runs a step on the device: block copies, drafts, the forward pass, and what is read from it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workers.backends.attention import KVStore
from workers.backends.base import Backend, Executor
from workers.core.arrays import Ints
from workers.core.scheduler.batch import Batch
from workers.core.scheduler.sampling import GRAMMAR, SampleBatch
from workers.core.scheduler.step import LabelLogprobs, Step, StepResult
from workers.core.scheduler.verifier import kv_moves
from workers.runner.device_tokens import DeviceTokens
from workers.runner.kv_moves import KVMover
from workers.runner.logits import LogitsProcessor
from workers.runner.penalties import Penalties
from workers.runner.proposers.draft_runner import DraftRunner


class TargetModel(NamedTuple):
    """The served model, as the runner calls it. With several ranks, each call goes to them all."""

    logits: LogitsProcessor
    hidden_size: int
    store: KVStore
    execute: Executor  # its rows have the final state, and then what the draft runner taps


class ModelRunner:
    """Launches each `Step` without waiting for the device, unless a grammar or a search must."""

    def __init__(
        self,
        target: TargetModel,
        drafts: DraftRunner,
        tokens: DeviceTokens,
        penalties: Penalties,
        mover: KVMover,
        backend: Backend,
    ) -> None:
        self.pools = target.store.tensors | drafts.pools
        self.target, self.drafts, self._mover = target, drafts, mover
        self._tokens, self._penalties, self._backend = tokens, penalties, backend
        self._inference_mode = torch.inference_mode()  # as a decorator, it is made for each call

    def launch(self, step: Step) -> Callable[[], StepResult]:
        """Start the step. The result waits until its KV is written, and returns what was read."""
        with self._inference_mode:
            return self._launch(step)

    def _launch(self, step: Step) -> Callable[[], StepResult]:
        for batch in step.batch, step.draft and step.draft.batch:
            if batch and batch.copies:
                self._backend.copy_blocks(self.pools, batch.copies)
        if step.counts:
            self._penalties.update(step.counts)
        self.target.logits.start_step()
        tokens = self._tokens.load(step)
        trees = self.drafts.propose(step)
        read = self._run_target(step, step.batch, tokens) if step.batch else StepResult
        wait = self._backend.download([])

        def result() -> StepResult:
            wait()
            own = read()
            own.trees = trees
            if step.drafts and (moves := kv_moves(step, own)):
                with self._inference_mode:
                    self._mover.move(moves)
            return own

        return result

    def _run_target(self, step: Step, batch: Batch, tokens: Tensor) -> Callable[[], StepResult]:
        backend, logits, samples = self._backend, self.target.logits, step.samples
        if not batch.only_decodes and not self.drafts.reads_every_row:
            batch.unread = _unread_rows(step, batch)
        # Asked for first, so that the grammars' masks are made while the forward pass runs.
        # They follow the step's own inputs, with the token in flight and every draft, so a
        # grammar costs neither a step nor the drafts.
        inputs = backend.download([tokens]) if samples and samples.features & GRAMMAR else None
        states = self.target.execute(batch, tokens)
        hidden = states[:, : self.target.hidden_size] if self.drafts.taps else states
        late_slots, sampled, read_samples, read_inputs = [], None, None, None
        if samples:
            if inputs:
                late_slots = _fetch_masks(samples, inputs()[0].numpy())
            sampled, read_samples = logits.sample(samples, hidden)
        read_top_k = logits.top_k(step.top_k, hidden) if step.top_k else None
        read_logprobs = {
            chunk: logits.label_logprobs(request, hidden, batch.row_starts.item(chunk))
            if isinstance(request, LabelLogprobs)
            else logits.prompt_logprobs(request, hidden, batch.row_starts.item(chunk + 1))
            for chunk, request in step.logits_requests.items()
        }
        self.drafts.observe(step, states, sampled)
        # Last, since all of the above reads what the step before left.
        if sampled is not None and (verified := self._tokens.remember(step, sampled)) is not None:
            read_inputs = backend.download([verified])

        def read() -> StepResult:
            result = StepResult(late_slots=late_slots)
            if read_samples:
                result.samples = read_samples()
            if read_inputs:
                result.sampled_inputs = read_inputs()[0].numpy()
            if read_top_k:
                result.top_k = read_top_k()
            for chunk, read_chunk in read_logprobs.items():
                result.logprobs[chunk] = read_chunk()
            return result

        return read


def _unread_rows(step: Step, batch: Batch) -> Ints:
    """For each chunk, how many rows come before the first whose logits are needed."""
    unread = batch.ends - batch.starts
    for read in step.samples, step.top_k:
        if read:
            np.minimum.at(unread, read.chunks, read.rows - batch.row_starts[read.chunks])
    for chunk, request in step.logits_requests.items():
        if isinstance(request, LabelLogprobs):
            unread[chunk] = min(request.rows)
        else:
            unread[chunk] -= len(request.tokens)
    return unread


def _fetch_masks(samples: SampleBatch, tokens: Ints) -> list[int]:
    """Give each guided row its mask, and return the slots for which any came late."""
    waits = {}
    for row in samples.rows_with(GRAMMAR).tolist():
        unseen = [] if samples.unseen is None else samples.unseen[row].tolist()
        following = [tokens.item(index) for index in unseen if index >= 0]
        waits[row] = samples.requests[row].guide.request_mask(following)
    samples.masks, late_slots = np.full(len(samples), b"", object), set()
    for row, wait in waits.items():
        if (mask := wait()) is None:
            late_slots.add(samples.slots.item(row))
        samples.masks[row] = mask or b""
    return sorted(late_slots)
