"""Telling a request that kills workers from those that merely ran beside it.

Each request on a worker that dies gets a strike, and loses its strikes when it makes progress.
With two it runs apart from every other suspect, so that the third is its own.
"""

from dataclasses import dataclass, field

from kvtransfer.messages import Address

MAX_STRIKES = 3
MAX_DEATHS = 10  # with or without progress between them
# Workers often die together, and the news of the others takes a moment.
BACKOFF_S = 1.0


@dataclass
class Suspicion:
    strikes: int = 0
    not_before_s: float = float("-inf")
    _deaths: int = 0
    _lost_on: set[Address] = field(default_factory=set)  # silent; a strike if found dead
    _stalled_choices: set[int] = field(default_factory=set)

    @property
    def is_guilty(self) -> bool:
        return self.strikes >= MAX_STRIKES or self._deaths >= MAX_DEATHS

    @property
    def runs_alone(self) -> bool:
        return self.strikes >= MAX_STRIKES - 1

    def clashes(self, other: "Suspicion") -> bool:
        return bool(self.strikes and other.strikes) and (self.runs_alone or other.runs_alone)

    def on_loss(self, worker: Address, open_choices: set[int], now_s: float) -> None:
        if self._lost_on:
            self.not_before_s = now_s + BACKOFF_S
        self._lost_on.add(worker)
        self._stalled_choices = open_choices

    def on_death(self, worker: Address) -> None:
        if worker in self._lost_on:
            self.strikes += 1
            self._deaths += 1

    def on_progress(self, choice: int) -> None:
        self._stalled_choices.discard(choice)
        if self._lost_on and not self._stalled_choices:
            self._lost_on.clear()
            self.strikes = 0
