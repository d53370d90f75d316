"""The device's side of a search for trees of drafts. The host waits for each level."""

from functools import partial

import torch
from torch import Tensor

from workers.backends.products import Linear
from workers.core.arrays import ints
from workers.core.drafts.tree_search import TreeSearch
from workers.core.scheduler.draft_tree import DraftTree
from workers.core.scheduler.sampling import SampleBatch
from workers.core.scheduler.step import DraftRoots, Step
from workers.runner.device_tokens import SCRATCH_ROW
from workers.runner.noise import gumbel_of
from workers.runner.proposers.draft_runner import DraftContext
from workers.runner.proposers.network import DraftNetwork
from workers.runner.sample_rows import SampleRows
from workers.runner.sampler import Sampler
from workers.runner.sampling_pass import NO_LOGPROBS, SamplingPass

# Finite, so that a row whose other tokens are all banned repeats one, and does not become NaN.
TAKEN_LOGIT = -1e4


class TreeMaker:
    """Runs the passes that a `TreeSearch` asks for.

    It keeps each state under its number, and that node's token at the same row of the inputs.
    """

    def __init__(self, context: DraftContext, drafter: DraftNetwork) -> None:
        config, backend, graphs, sampler, tokens = context
        like = drafter.like_states
        kept = like.new_zeros(config.most_search_states - SCRATCH_ROW, like.shape[1])

        def keep(numbers: Tensor, own_tokens: Tensor, rows: Tensor, states: Tensor) -> list[Tensor]:
            own = states[rows]
            kept[numbers], tokens.inputs[numbers] = own, own_tokens
            return [own]

        def next_inputs(own_tokens: Tensor, parents: Tensor) -> list[Tensor]:
            return [drafter.next_input(own_tokens, kept[parents])]

        self._download, self._execute = backend.download, drafter.execute
        self._keep = graphs.capture(keep, ints(SCRATCH_ROW), ints(0), ints(0), like)
        self._next_inputs = graphs.capture(next_inputs, ints(0), ints(SCRATCH_ROW))
        self._passes = [
            SamplingPass(
                graphs, sampler, tokens, partial(children, sampler, head, config.branches), (like,)
            )
            for head in drafter.heads
        ]

    def make(self, step: Step, roots: DraftRoots, states: Tensor) -> list[DraftTree]:
        search, samples = TreeSearch(step), roots.samples
        (states,) = self._keep(samples.rows, step.tokens, samples.rows, states)
        while True:
            samples.max_logprobs = NO_LOGPROBS
            found = self._passes[min(search.depth, len(self._passes) - 1)](samples, states)
            if not (next_pass := search.advance(*map(Tensor.tolist, self._download(found)()))):
                return search.trees
            batch, tokens, parents, frontier, numbers, samples = next_pass
            (states,) = self._next_inputs(tokens, parents)
            if self._execute and batch:
                states = self._execute(batch, states)
            (states,) = self._keep(numbers, tokens[frontier], frontier, states)


def children(
    sampler: Sampler,
    head: Linear,
    count: int,
    batch: SampleBatch,
    rows: SampleRows | None,
    states: Tensor,
) -> list[Tensor]:
    """For each state, `count` tokens and the drafter's confidence that the target samples each.

    They are sampled without replacement, with the target's own noise. So the confidence is a
    token's probability, weighed by the noise that it is known to get.
    """
    logits, picks = head(states), []
    scores = logits.to(torch.float32, copy=True)
    for _ in range(count):
        picks += sampler.sample(logits.clone(), batch, rows)
        logits.scatter_(1, picks[-1][:, None], TAKEN_LOGIT)
    tokens = torch.stack(picks, 1)
    if rows is None or rows.keys is None:
        confidences = scores.softmax(-1).gather(1, tokens)
    else:
        is_random = rows.temperatures[:, None] > 0
        scores /= torch.where(is_random, rows.temperatures[:, None], 1.0)
        probabilities = scores.softmax(-1).gather(1, tokens)
        weights = probabilities * (gumbel_of(rows.keys, tokens) * is_random).exp()
        confidences = weights / (1 + (weights - probabilities).sum(1, keepdim=True))
    return [tokens, confidences.nan_to_num_(0).clamp_(0, 1)]
