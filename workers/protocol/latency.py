"""How fast a worker is, learned from its own work."""

from operator import mul
from typing import NamedTuple

Line = tuple[float, ...]  # seconds for one unit of each term


class Evidence(NamedTuple):
    samples: int = 0
    usual: tuple[float, ...] = ()  # the mean of each term; far from there, a line is a guess


class Pace(NamedTuple):
    """A line is empty until it has been measured."""

    prefill: Line = ()  # a step, a token, and a pair of tokens of which one attends to the other
    decode: Line = ()  # a step, and a sequence in it
    link: Line = ()  # a write to a peer, and a byte
    restore: Line = ()  # a copy from host memory, and a byte
    evidence: tuple[Evidence, ...] = (Evidence(),) * 4

    @property
    def lines(self) -> dict[str, Line]:
        return dict(zip(self._fields, self[:-1], strict=False))


def predict_s(line: Line, *terms: float) -> float:
    return float(sum(map(mul, line, terms)))


def attention_pairs(start: int, end: int) -> int:
    return (end * end - start * start) // 2
