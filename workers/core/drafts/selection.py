"""Which drafter serves which proposer."""

from workers.core.drafts.draft_cache import EagleDrafter, ModelDrafter
from workers.core.drafts.ngram import NgramDrafter
from workers.core.drafts.speculative import Speculator
from workers.core.scheduler.draft_scheduler import Drafter
from workers.core.scheduler.scheduler import Scheduler

DRAFTERS: dict[str, type[Speculator]] = {
    "ngram": NgramDrafter,
    "model": ModelDrafter,
    "eagle3": EagleDrafter,
    "medusa": Speculator,
}


def drafter_for(scheduler: Scheduler) -> Drafter:
    settings = scheduler.capacity.speculation
    return DRAFTERS[settings.proposer](scheduler, settings) if settings else Drafter()
