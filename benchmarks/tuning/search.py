"""The settings to try, and the choice between them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from benchmarks.tuning.estimates import Estimate
from benchmarks.tuning.goodput import Goodput
from benchmarks.tuning.points import Point
from cluster.config.settings import Config, parse_config
from workers.config.errors import StartupError

BATCH_TOKENS = 1024, 2048, 8192
TYPICAL_TOKENS = 2048, 8192, 16_384
WORTHWHILE = 1.05  # a default stays unless another value gains more than the search can blur


class Result(NamedTuple):
    config: Config
    goodputs: Sequence[Goodput]  # one for each kind of traffic

    @property
    def merit(self) -> float:
        """The geometric mean, so that no kind of traffic outweighs another."""
        return float(prod(g.requests_per_s for g in self.goodputs) ** (1 / len(self.goodputs)))


Measure = Callable[[list[Config]], list[Result]]


def layouts(point: Point) -> Iterator[Config]:
    """Every division of all the GPUs into roles and widths, with the other settings at default."""
    kept = point.read_config().model_dump(include={"model", "device", "max_model_len"})
    counts = range(1, point.gpus + 1)
    widths = [width for width in counts if point.model.shape.divides(width)]
    for decode, width in product(counts, widths):
        decoders = kept | {"decode": decode, "tensor_parallel": width}
        spare = point.gpus - decode * width
        if spare == 0 and decode > 1:  # a lone worker's death would stop every stream for minutes
            yield parse_config(decoders, {"prefill": 0})
        for own in (own for own in widths if spare > 0 and spare % own == 0):
            yield parse_config(decoders, {"prefill": spare // own, "prefill_tensor_parallel": own})


def fits(point: Point, config: Config) -> bool:
    try:
        for role in config.roles.values():
            Estimate(point, config, role.tp_size).pool_tokens()
    except StartupError:
        return False
    return True


def tune(point: Point, measure: Measure) -> list[Result]:
    """The best split and the best colocated config, with the better first."""

    def best_of(configs: list[Config]) -> Result | None:
        results = measure([config for config in configs if fits(point, config)])
        return max(results, key=lambda result: result.merit, default=None)

    choices = {"max_batch_tokens": BATCH_TOKENS}
    if len(set(point.model.shape.windows)) > 1:
        choices["typical_context_tokens"] = TYPICAL_TOKENS
    tuned = []
    for is_split in True, False:
        if best := best_of([c for c in layouts(point) if bool(c.prefill) == is_split]):
            for name, values in choices.items():
                rival = best_of([best.config.model_copy(update={name: v}) for v in values])
                if rival and rival.merit > WORTHWHILE * best.merit:
                    best = rival
            tuned.append(best)
    return sorted(tuned, key=lambda result: -result.merit)
