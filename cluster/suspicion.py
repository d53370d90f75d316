"""Telling a request that kills workers from those that merely ran beside it.

Each request on a worker that dies gets a strike, and loses its strikes when it makes progress.
With two, a worker runs it apart from every other suspect, so that the third is its own.
"""

from dataclasses import dataclass, field

from kvtransfer.messages import Address
from workers.protocol import STRIKES_TO_RUN_ALONE

MAX_STRIKES = STRIKES_TO_RUN_ALONE + 1
MAX_DEATHS = 10  # whether or not it ran, or made progress between them
# Workers often die together, and the news of the others takes a moment.
BACKOFF_S = 1.0


@dataclass
class Suspicion:
    strikes: int = 0
    not_before_s: float = float("-inf")
    trial_began: bool = False  # a suspect may have been kept waiting by the worker that died
    _deaths: int = 0
    # Workers lost since its last progress, and whether it was running there. Not all will be dead.
    _lost_on: dict[Address, bool] = field(default_factory=dict)
    _stalled_choices: set[int] = field(default_factory=set)

    @property
    def is_guilty(self) -> bool:
        return self.strikes >= MAX_STRIKES or self._deaths >= MAX_DEATHS

    def on_loss(self, worker: Address, open_choices: set[int], now_s: float) -> None:
        if self._lost_on:
            self.not_before_s = now_s + BACKOFF_S
        self._lost_on[worker] = self.trial_began or not self.strikes
        self._stalled_choices = open_choices

    def on_death(self, worker: Address) -> None:
        if worker in self._lost_on:
            self.strikes += self._lost_on[worker]
            self._deaths += 1

    def on_progress(self, choice: int) -> None:
        self._stalled_choices.discard(choice)
        if self._lost_on and not self._stalled_choices:
            self._lost_on.clear()
            self.strikes = 0
