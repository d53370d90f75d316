"""Chains of drafts, made in the step that verifies them. Nothing here waits for the device."""

from functools import partial

from torch import Tensor

from workers.backends.products import Linear
from workers.core.arrays import ints
from workers.core.scheduler.sampling import SampleBatch
from workers.core.scheduler.step import DraftRoots, Step
from workers.runner.device_tokens import SCRATCH_ROW
from workers.runner.proposers.draft_runner import DraftContext
from workers.runner.proposers.network import DraftNetwork
from workers.runner.sample_rows import SampleRows
from workers.runner.sampling_pass import NO_LOGPROBS, SamplingPass


class ChainMaker:
    """Samples one draft from each state, with the target's own noise, so the two often agree."""

    def __init__(self, context: DraftContext, drafter: DraftNetwork) -> None:
        sampler, tokens = context.sampler, context.tokens

        def work(
            head: Linear, batch: SampleBatch, rows: SampleRows | None, states: Tensor, at: Tensor
        ) -> list[Tensor]:
            (drafts,) = sampler.sample(head(states), batch, rows)
            tokens.inputs[at] = drafts
            return [drafter.next_input(drafts, states)]

        padding = drafter.like_states, ints(SCRATCH_ROW)
        self._execute = drafter.execute
        self._passes = [
            SamplingPass(context.graphs, sampler, tokens, partial(work, head), padding)
            for head in drafter.heads
        ]

    def make(self, step: Step, roots: DraftRoots, states: Tensor) -> None:
        """Write the step's drafts into `DeviceTokens.inputs`, from the states of their roots."""
        assert step.drafts and step.samples
        for depth in range(roots.counts[0]):
            # The longest chains come first, so the rows only get fewer.
            samples = step.samples.take(step.drafts.roots[roots.counts > depth] + depth)
            samples.max_logprobs, count = NO_LOGPROBS, len(samples)
            states = states[:count]
            if depth and self._execute and step.draft:
                ends = roots.first_positions[:count] + depth
                batch = step.draft.batch.select(roots.chunks[:count], ends - 1, ends)
                states = self._execute(batch, states)
            sample = self._passes[min(depth, len(self._passes) - 1)]
            (states,) = sample(samples, states, samples.rows + 1)


def chain_roots(step: Step, input_shift: int) -> DraftRoots | None:
    if not (drafts := step.drafts) or not step.samples:
        return None
    samples = step.samples.take(drafts.roots)
    firsts = samples.positions - input_shift
    return DraftRoots(samples, drafts.counts, drafts.previous_nodes, drafts.draft_chunks, firsts)
