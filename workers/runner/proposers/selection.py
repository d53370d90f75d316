"""Which draft runner serves which kind of draft model."""

from typing import Protocol

from workers.backends.attention import KVStore
from workers.backends.base import Backend, Executor, Forward
from workers.models.base import Model
from workers.models.families.eagle import Eagle3
from workers.models.families.medusa import Medusa
from workers.models.loading.drafts import Draft
from workers.runner.proposers.draft_model import DraftModelRunner
from workers.runner.proposers.draft_runner import DraftRunner
from workers.runner.proposers.eagle import EagleRunner
from workers.runner.proposers.medusa import MedusaRunner
from workers.runner.sampler import Sampler


class WithCache(Protocol):
    """Gives a draft model's forward pass its pools, and an executor over them."""

    def __call__(self, forward: Forward, input_size: int = 0) -> tuple[KVStore, Executor]: ...


def draft_runner_for(
    draft: Draft | None,
    backend: Backend,
    sampler: Sampler,
    with_cache: WithCache,
    hidden_size: int,
    most_drafts: int,
) -> DraftRunner:
    match draft:
        case Model():
            return DraftModelRunner(backend, sampler, draft, *with_cache(draft.forward))
        case Eagle3():
            store, execute = with_cache(draft.forward, draft.input_size)
            return EagleRunner(backend, sampler, draft, store, execute, most_drafts)
        case Medusa():
            return MedusaRunner(backend, sampler, draft, hidden_size)
        case _:
            return DraftRunner(backend, sampler)
