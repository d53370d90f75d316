"""The latency models that the router uses, smoothed from those that the workers measure."""

from collections.abc import Collection
from dataclasses import dataclass
from statistics import fmean, median

from cluster.routing.index import Geometry, geometry_of
from workers.protocol.capacity import TARGET
from workers.protocol.latency import Coefficients, FitStats, LatencyModel, predict_s
from workers.protocol.messages import WorkerInfo

# An 8B model on a recent GPU. It serves only until some worker has measured better.
UNMEASURED = LatencyModel(
    (0.01, 32e-6, 1.3e-9), (0.01, 40e-6), (0.001, 1 / 25e9), (0.001, 1 / 25e9), (0.001, 1 / 7e9)
)
# Equal machines measure this far apart, and the luckiest must not get all the work for it.
NOISE_FACTOR = 2
MIN_TRUSTED_SAMPLES = 20


@dataclass(frozen=True, eq=False)
class Profile:
    """All that decides how long a worker takes: its latency model, geometry and limits.

    Equal workers share one instance, so a request is estimated once for all of them.
    """

    latency: LatencyModel
    geometry: Geometry
    token_bytes: tuple[int, ...]  # for each pool of the geometry
    batch_tokens: int
    sequences: int  # the most that run at once
    tokens_per_step: float = 1.0  # that a decoding sequence gains, with its accepted drafts

    def prefill_s(self, tokens: int, pairs: int) -> float:
        return predict_s(self.latency.prefill, -(-tokens // self.batch_tokens), tokens, pairs)

    def kv_bytes(self, tokens: int) -> int:
        """Return the bytes that a hand-off of this many tokens must move."""
        pools = zip(self.geometry.pools, self.token_bytes, strict=True)
        return sum(size * pool.spec.handoff_tokens(tokens) for pool, size in pools)


class Profiler:
    """Gives workers the cluster's typical coefficients, unless their own clearly differ."""

    def __init__(self) -> None:
        self._typical = UNMEASURED.coefficients

    def profiles(self, workers: Collection[tuple[WorkerInfo, LatencyModel]]) -> list[Profile]:
        # Only use could show that a slow link has recovered, so its last figure is not kept.
        self._typical |= {
            kind: UNMEASURED.coefficients[kind] for kind in ("link", "restore", "disk")
        }
        measured = [
            list(zip(latency.coefficients.values(), latency.fit_stats, strict=True))
            for _, latency in workers
        ]
        for name, column in zip(self._typical, zip(*measured, strict=True), strict=False):
            self._typical[name] = _median(column) or self._typical[name]
        # Acceptance follows the traffic and not the machine, so no worker keeps its own figure.
        gains = [latency.tokens_per_step for _, latency in workers if latency.tokens_per_step]
        tokens_per_step = median(gains or [1.0])
        shared: dict[object, Profile] = {}
        profiles = []
        for (info, _), own in zip(workers, measured, strict=True):
            prefill, decode, link, restore, disk = map(_trusted, own, self._typical.values())
            geometry = geometry_of(info.capacity)
            fields = (
                LatencyModel(prefill, decode, link, restore, disk),
                geometry,
                tuple(info.token_bytes[pool] for pool in geometry.pools),
                info.capacity.batch_tokens[TARGET],
                info.capacity.most_running,
                tokens_per_step if info.capacity.speculation else 1.0,
            )
            profiles.append(shared.setdefault(fields, Profile(*fields)))
        return profiles


def _median(measured: Collection[tuple[Coefficients, FitStats]]) -> Coefficients:
    """Return the median of the best-sampled coefficients, by their time for the usual work."""
    best = min(MIN_TRUSTED_SAMPLES, max(fit_stats.samples for _, fit_stats in measured))
    known = [
        (coefficients, fit_stats)
        for coefficients, fit_stats in measured
        if coefficients and fit_stats.samples >= best
    ]
    if not known:
        return ()
    usual = [fmean(term) for term in zip(*(fit_stats.usual for _, fit_stats in known), strict=True)]
    ranked = sorted(
        (coefficients for coefficients, _ in known),
        key=lambda coefficients: predict_s(coefficients, *usual),
    )
    return ranked[(len(ranked) - 1) // 2]


def _trusted(measured: tuple[Coefficients, FitStats], typical: Coefficients) -> Coefficients:
    """Return a worker's own coefficients if they are well sampled and far from the typical."""
    own, (samples, usual) = measured
    if samples < MIN_TRUSTED_SAMPLES:
        return typical
    low, high = sorted(predict_s(coefficients, *usual) for coefficients in (own, typical))
    return own if high > low * NOISE_FACTOR else typical
