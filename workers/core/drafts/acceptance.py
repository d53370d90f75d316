"""How far it pays to draft for each sequence, going by how its drafts have fared."""

import math

import numpy as np

from workers.core.arrays import Ints
from workers.core.scheduler.slots import SlotTable

LEAST_CHANCE = 0.3  # of being accepted, for a draft to be worth its place in a step
# What is assumed before any evidence, and again once that has faded.
PRIOR_ACCEPTED, PRIOR_TRIED = 1.6, 2.0
FADE_PER_DRAFT = 0.94
FADE_PER_SAMPLE = 0.99  # so a sequence that has stopped drafting tries again now and then


def worthwhile_depths(table: SlotTable, slots: Ints) -> Ints:
    accepted, tried = table.drafts_accepted[slots], table.drafts_tried[slots]
    chances = (accepted + PRIOR_ACCEPTED) / (tried + PRIOR_TRIED)
    depths: Ints = (math.log(LEAST_CHANCE) / np.log(chances)).astype(np.int64)
    return depths


def record_acceptance(
    table: SlotTable, slots: Ints, offered: Ints | int, accepted: Ints | int
) -> None:
    tried = np.minimum(offered, accepted + 1)  # those behind the first rejected one were not tested
    fade = FADE_PER_SAMPLE * FADE_PER_DRAFT**tried
    table.drafts_accepted[slots] = table.drafts_accepted[slots] * fade + accepted
    table.drafts_tried[slots] = table.drafts_tried[slots] * fade + tried
