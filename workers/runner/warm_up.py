"""Steps on scratch blocks, which load every kernel and show how much memory a step can take."""

import numpy as np
import torch

from workers.backends.attention import KVStore
from workers.core.arrays import Ints, ints
from workers.core.scheduler.sampling import PARAMS_DTYPE, SampleBatch, SampleRequest
from workers.core.scheduler.step import CountUpdate, Step
from workers.core.scheduler.tree import ROOT, Tree
from workers.protocol.requests import SamplingParams
from workers.runner.model_runner import ModelRunner

# These need every kernel of the sampler.
COSTLY = SamplingParams(
    temperature=1, top_p=0.9, min_p=0.1, presence_penalty=1, logit_bias={0: 1}, logprobs=1
)


@torch.inference_mode()
def warm_up(runner: ModelRunner, tokens: int) -> None:
    """Compile and load every kernel now, so that no request waits for one."""
    store = runner.target.store
    for length in tokens, 1:
        runner.launch(_sampling_step(store, ints(0), ints(length), sampled=1))()
    # A tree's mask may need a kernel with no window, which no layer has used so far.
    batch = store.scratch_batch(ints(0), ints(3))
    batch.trees[0] = Tree((ROOT, ROOT))
    runner.launch(Step(batch, np.zeros(3, np.int64)))()
    runner.drafts.warm_up()


def run_worst_step(runner: ModelRunner, tokens: int, sequences: int, context: int) -> None:
    """Run a step's most tokens, samples and beams, and a token that sees a whole context."""
    decodes = min(tokens, sequences) - 1
    prompts = [min(context, tokens - start) for start in range(decodes, tokens, context)]
    ends = ints(*[1] * decodes, *prompts, context)
    starts = np.zeros_like(ends)
    starts[-1] = context - 1
    step = _sampling_step(runner.target.store, starts, ends, min(sequences, len(ends) - 1))
    assert step.samples
    step.samples.params["candidates"] = 1
    step.top_k = step.samples  # beams have no fused kernel, so they take more memory than samples
    runner.launch(step)()


def _sampling_step(store: KVStore, starts: Ints, ends: Ints, sampled: int) -> Step:
    """A step whose first chunks are sampled with `COSTLY`."""
    batch, chunks = store.scratch_batch(starts, ends), np.arange(sampled)
    request = SampleRequest(COSTLY, 0, [0], 1)
    params = np.array([request.record()] * sampled, PARAMS_DTYPE)
    params["count_row"] = chunks
    rows, requests = batch.row_starts[chunks + 1] - 1, np.full(sampled, request)
    counts = CountUpdate([(chunks.tolist(), [0])], chunks, np.zeros_like(chunks))
    samples = SampleBatch(
        chunks, chunks, rows, ends[chunks], params, requests, int(params["features"][0]), 1
    )
    return Step(batch, np.zeros(batch.num_rows, np.int64), samples=samples, counts=counts)
