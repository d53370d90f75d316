"""Which draft scheduler serves which kind of draft."""

from workers.core.drafts.draft_model import DraftModelScheduler
from workers.core.drafts.eagle import EagleScheduler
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
    config = scheduler.capacity.speculation
    return DRAFT_SCHEDULERS[config.proposer](scheduler, config) if config else DraftScheduler()
