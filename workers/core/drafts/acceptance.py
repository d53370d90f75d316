"""How far it pays to draft for one sequence, going by how its drafts have fared."""

from dataclasses import dataclass
from math import log

LEAST_CHANCE = 0.3  # of being accepted, for a draft to be worth its place in a step
# What is assumed before any evidence, and again once that has faded.
PRIOR_ACCEPTED, PRIOR_TRIED = 1.6, 2.0
FADE_PER_DRAFT = 0.94
FADE_PER_DRAW = 0.99  # so a sequence that has stopped drafting tries again now and then


@dataclass(slots=True)
class Acceptance:
    accepted: float = 0.0
    tried: float = 0.0

    @property
    def worthwhile_depth(self) -> int:
        chance = (self.accepted + PRIOR_ACCEPTED) / (self.tried + PRIOR_TRIED)
        return int(log(LEAST_CHANCE) / log(chance))

    def add(self, offered: int, accepted: int) -> None:
        """Drafts behind the first rejected one were never put to the test."""
        tried = min(offered, accepted + 1)
        fade = FADE_PER_DRAW * FADE_PER_DRAFT**tried
        self.accepted = self.accepted * fade + accepted
        self.tried = self.tried * fade + tried
