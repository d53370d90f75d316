"""How fast a worker is, learned from its own work."""

from operator import mul
from typing import NamedTuple

Coefficients = tuple[float, ...]  # seconds for one unit of each term


class FitStats(NamedTuple):
    samples: int = 0
    usual: tuple[float, ...] = ()  # the mean of each term; far from there, a line is a guess


class LatencyModel(NamedTuple):
    """A line is empty until it has been measured."""

    prefill: Coefficients = ()  # a step, a token, and a query-key pair of attention
    decode: Coefficients = ()  # a step, and a sequence in it
    link: Coefficients = ()  # a write to a peer, and a byte
    restore: Coefficients = ()  # a copy from host memory, and a byte
    fit_stats: tuple[FitStats, ...] = (FitStats(),) * 4

    @property
    def lines(self) -> dict[str, Coefficients]:
        return dict(zip(self._fields, self[:-1], strict=False))


def predict_s(coefficients: Coefficients, *terms: float) -> float:
    return float(sum(map(mul, coefficients, terms)))


def attention_pairs(start: int, end: int) -> int:
    return (end * end - start * start) // 2
