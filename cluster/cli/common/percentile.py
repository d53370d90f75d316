"""One definition of a percentile, so that modelled and measured figures can be compared."""

from collections.abc import Sequence
from math import ceil


def percentile(values: Sequence[float], share: float) -> float:
    """Return the percentile by nearest rank, so that it is always one of the values."""
    return sorted(values)[ceil(share * len(values)) - 1]
