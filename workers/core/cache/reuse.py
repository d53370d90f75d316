"""What a pool has learned of how its blocks are reused."""

from collections import defaultdict
from enum import StrEnum, auto
from math import inf

# Time is told by new blocks, and a turnover is as many as fill the pool.
TICKS_PER_TURNOVER = 8
MAX_AGE_TICKS = 4 * TICKS_PER_TURNOVER  # an older block has no value
DECAY = 1 - 1 / (32 * TICKS_PER_TURNOVER)  # of the evidence, each tick
PRIOR_WEIGHT = 8  # a prior weighs as much as this many reused sequences


class BlockUse(StrEnum):
    """What a sequence last did with a block."""

    EXTENDED = auto()  # computed it, or computed more after it
    PREFETCHED = auto()  # fetched it for a request that has yet to start
    SENT = auto()  # sent it to another worker
    SLID = auto()  # moved its window past it
    SHARED = auto()  # began with it, as several others have


# For `EXTENDED`, from 0 to 3: the old text was about nil, half, once or twice the new, or more.
Kind = BlockUse | int


class ReuseModel:
    """Learns the chance that a block is reused in a tick, by its kind and age.

    Evicted blocks are evidence for a while, or a kind that is wrongly evicted would stay so. But
    they understate reuse, since their text may well come back to another worker.
    """

    def __init__(self) -> None:
        self._hits: dict[Kind, list[float]] = defaultdict(lambda: [0.0] * MAX_AGE_TICKS)
        self._exposures: dict[Kind, list[float]] = defaultdict(lambda: [0.0] * MAX_AGE_TICKS)
        self._factors: dict[Kind, float] = defaultdict(lambda: 1.0)
        self._yields: dict[Kind, list[float]] = {}

    def observe(self, kind: Kind, age: int, weight: float, reused: bool) -> None:
        if age < MAX_AGE_TICKS:
            self._hits[kind][age] += weight if reused else 0.0
            self._exposures[kind][age] += weight

    def value(self, kind: Kind, age: int) -> float:
        """Return the hits per tick that keeping a block of this kind and age should earn."""
        if kind is BlockUse.PREFETCHED:
            return inf if age < TICKS_PER_TURNOVER else 0.0
        if age >= MAX_AGE_TICKS:
            return 0.0
        if kind not in self._yields:
            return inf
        # Halving it each turnover keeps noise from overturning the order of recency.
        discount: float = 0.5 ** (age / TICKS_PER_TURNOVER)
        return self._yields[kind][age] * discount

    def fit(self) -> None:
        """Refit one curve over age, times a factor for each kind, bent by the kind's evidence."""
        hits, exposures, factors = self._hits, self._exposures, self._factors
        # The reuse of these two kinds would dwarf that of all the others.
        pooled = [kind for kind in hits if kind not in (BlockUse.PREFETCHED, BlockUse.SHARED)]
        seen = [sum(hits[k][age] for k in pooled) for age in range(MAX_AGE_TICKS)]
        exposed = [
            sum(exposures[k][age] * factors[k] for k in pooled) for age in range(MAX_AGE_TICKS)
        ]
        chance, curve = (sum(seen) + 1) / (sum(exposed) + 1), []
        for age in range(MAX_AGE_TICKS):
            chance = _estimate(seen[age], exposed[age], chance)  # the age before is the prior
            curve.append(chance)
        for kind in hits:
            hits[kind] = [n * DECAY for n in hits[kind]]
            exposures[kind] = [n * DECAY for n in exposures[kind]]
            # Until shown otherwise, text that has mostly come back before will do so again.
            prior = 1 + kind if isinstance(kind, int) else 1
            expected = sum(n * chance for n, chance in zip(exposures[kind], curve, strict=True))
            factor = (sum(hits[kind]) + PRIOR_WEIGHT * prior) / (expected + PRIOR_WEIGHT)
            factors[kind] = factor
            chances = map(_estimate, hits[kind], exposures[kind], (factor * c for c in curve))
            self._yields[kind] = _best_yields([min(1.0, chance) for chance in chances])


def _estimate(hits: float, exposures: float, prior: float) -> float:
    """Return a rate of reuse, smoothed towards the prior."""
    return (hits + PRIOR_WEIGHT) / (exposures + PRIOR_WEIGHT / prior)


def _best_yields(chances: list[float]) -> list[float]:
    """Return, for each age, the most hits per tick that keeping a block from then can earn."""
    spans: list[tuple[float, float, float]] = []  # later ages, the earliest on top
    yields = []
    for chance in reversed(chances):
        hits, ticks, left = chance, 1.0, 1 - chance
        while spans and spans[-1][0] * ticks >= hits * spans[-1][1]:
            more_hits, more_ticks, then_left = spans.pop()
            hits, ticks, left = hits + left * more_hits, ticks + left * more_ticks, left * then_left
        spans.append((hits, ticks, left))
        yields.append(hits / ticks)
    return yields[::-1]
