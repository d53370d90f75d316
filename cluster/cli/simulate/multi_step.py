"""Many decode steps as one, since a long trace has a million of them and they are all alike."""

import numpy as np

from cluster.cli.simulate.prompts import ANSWER_TOKEN
from workers.core.arrays import Ints
from workers.core.scheduler.draft_scheduler import DraftScheduler
from workers.core.scheduler.plan import Chunks, Plan
from workers.core.scheduler.step import SampleResult, Step, StepResult
from workers.protocol.capacity import TARGET

MAX_REPEATS = 64  # bounds how early a stream takes a block, and how old a worker's last report is


class MultiStepScheduler(DraftScheduler):
    """Extends a step that only decodes with an equal chain of drafts for each sequence.

    Each accepted draft stands for one more step of the same batch. The chains end where a sequence
    finishes or blocks run short, which is where the scheduler would have something to decide.
    """

    def add_own_chunks(self, plan: Plan, running: Ints) -> None:
        # Unlike `add_drafts`, this comes after admission, so the drafts take nothing from a prompt.
        decodes, table = plan.chunks(TARGET), plan.slots
        if decodes is None or plan.has_prompts:
            return
        # This is negative for a sequence whose first token is due, which must be reported at once.
        tokens_left = (table.notify_at[decodes.slots] - decodes.ends).min().item()
        drafts = min(MAX_REPEATS - 1, tokens_left - 1, plan.spare_tokens // len(decodes.slots))
        while drafts > 0 and not _has_blocks(plan, decodes, drafts):
            drafts //= 2
        if drafts > 0:
            plan.drafts = np.full(len(decodes.slots), drafts)
            plan.extend(decodes, plan.drafts)


def most_repeats(step: Step) -> int:
    """The number of steps that this one stands for, if all its drafts are accepted."""
    return 1 + step.drafts.counts.item(0) if step.drafts else 1


def result_after(step: Step, repeats: int) -> StepResult:
    """The result of the first `repeats` of those steps. The later drafts are rejected."""
    if not step.samples:
        return StepResult()
    result = StepResult(SampleResult(np.full((len(step.samples), 1), ANSWER_TOKEN)))
    if step.drafts:
        result.sampled_inputs = ANSWER_TOKEN + step.drafts.depths // repeats
    return result


def _has_blocks(plan: Plan, decodes: Chunks, drafts: int) -> bool:
    cache = plan.caches[TARGET]
    (pool,) = cache.pools
    if pool.available >= len(decodes.slots) * drafts:
        return True
    missing_tokens = decodes.ends + drafts - cache.storage.writable[decodes.rows]
    return bool(np.ceil(missing_tokens / cache.block_size).sum() <= pool.available)
