"""Which drafter serves which proposer."""

from workers.scheduling.drafter import Drafter
from workers.scheduling.scheduler import Scheduler
from workers.speculation.draft_cache import EagleDrafter, ModelDrafter
from workers.speculation.ngram import NgramDrafter
from workers.speculation.speculator import Speculator

DRAFTERS: dict[str, type[Speculator]] = {
    "ngram": NgramDrafter,
    "model": ModelDrafter,
    "eagle3": EagleDrafter,
    "medusa": Speculator,
}


def drafter_for(scheduler: Scheduler) -> Drafter:
    settings = scheduler.capacity.speculation
    return DRAFTERS[settings.proposer](scheduler, settings) if settings else Drafter()
