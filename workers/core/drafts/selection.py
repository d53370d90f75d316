"""Which drafter serves which proposer."""

from workers.core.drafts.draft_cache import DraftModelScheduler, EagleScheduler
from workers.core.drafts.ngram import NgramScheduler
from workers.core.drafts.speculative import SpeculativeScheduler
from workers.core.scheduler.draft_scheduler import DraftScheduler
from workers.core.scheduler.scheduler import Scheduler

DRAFT_SCHEDULERS: dict[str, type[SpeculativeScheduler]] = {
    "ngram": NgramScheduler,
    "model": DraftModelScheduler,
    "eagle3": EagleScheduler,
    "medusa": SpeculativeScheduler,
}


def draft_scheduler_for(scheduler: Scheduler) -> DraftScheduler:
    settings = scheduler.capacity.speculation
    return (
        DRAFT_SCHEDULERS[settings.proposer](scheduler, settings) if settings else DraftScheduler()
    )
