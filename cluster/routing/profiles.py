"""The speeds that the router reckons with, from those that the workers have measured."""

from collections.abc import Collection
from dataclasses import dataclass

from cluster.routing.index import Geometry, geometry_of
from workers.cache.capacity import TARGET
from workers.pace import Line, Pace, attention_pairs, predict_s
from workers.protocol import WorkerInfo

# An 8B model on a recent GPU. It serves only until some worker has measured better.
UNMEASURED = Pace((0.01, 32e-6, 1.3e-9), (0.01, 40e-6), (0.001, 1 / 25e9), (0.001, 1 / 25e9))
# The work on which two lines are compared.
YARDSTICKS = Pace((1, 1024, attention_pairs(0, 1024)), (1, 16), (1, 1 << 26), (1, 1 << 26))
# Equal machines measure this far apart, and the luckiest must not get all the work for it.
NOISE_FACTOR = 2


@dataclass(frozen=True, eq=False)
class Profile:
    """All that decides how long a worker takes. Like workers share one, and so one forecast."""

    pace: Pace
    geometry: Geometry
    token_bytes: tuple[int, ...]  # for each pool of the geometry
    batch_tokens: int
    sequences: int

    def prefill_s(self, tokens: int, pairs: int) -> float:
        return predict_s(self.pace.prefill, -(-tokens // self.batch_tokens), tokens, pairs)

    def kv_bytes(self, tokens: int) -> int:
        """What must move so that a worker can go on from this many tokens later."""
        pools = zip(self.geometry[1], self.token_bytes, strict=True)
        return sum(size * min(tokens, pool.window or tokens) for pool, size in pools)


class Profiler:
    def __init__(self) -> None:
        self._typical = UNMEASURED

    def profiles(self, workers: Collection[tuple[WorkerInfo, Pace]]) -> list[Profile]:
        # Only use could show that a slow link has recovered, so its last figure is not kept.
        fallback = self._typical._replace(link=UNMEASURED.link, restore=UNMEASURED.restore)
        measured = zip(*(pace for _, pace in workers), Pace(), strict=True)
        self._typical = Pace(*map(_median, measured, YARDSTICKS, fallback))
        shared: dict[object, Profile] = {}
        profiles = []
        for info, pace in workers:
            geometry = geometry_of(info.capacity)
            fields = (
                Pace(*map(_trusted, pace, self._typical, YARDSTICKS)),
                geometry,
                tuple(info.token_bytes[pool] for pool in geometry[1]),
                info.capacity.batch_tokens[TARGET],
                info.capacity.sequences,
            )
            profiles.append(shared.setdefault(fields, Profile(*fields)))
        return profiles


def _median(lines: tuple[Line, ...], yardstick: Line, fallback: Line) -> Line:
    ranked = sorted(filter(None, lines), key=lambda line: predict_s(line, *yardstick))
    return ranked[(len(ranked) - 1) // 2] if ranked else fallback


def _trusted(own: Line, typical: Line, yardstick: Line) -> Line:
    low, high = sorted(predict_s(line, *yardstick) for line in (own, typical))
    return own if own and high > low * NOISE_FACTOR else typical
