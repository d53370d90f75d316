"""Dividing a cluster's GPUs, or its cores, between the workers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cluster.config import Config
from workers.config import Share
from workers.errors import StartupError

Resources = Mapping[str, float]


@dataclass(frozen=True)
class Allotment:
    """What each worker gets."""

    device: str
    cpus: float
    gpus: float
    share: Share


def allot(config: Config, nodes: Sequence[Resources]) -> Allotment:
    workers = config.prefill + config.decode
    gpus = sum(int(node.get("GPU", 0)) for node in nodes)
    if config.device == "cuda" or (config.device == "auto" and gpus):
        # With no GPU in sight, assume that an autoscaler will bring one for each.
        fraction = _fraction(workers, gpus or workers)
        return Allotment("cuda", 0, fraction, Share(threads=1, memory=fraction))
    cores = [count for node in nodes if (count := int(node.get("CPU", 0)))]
    if not cores:
        raise StartupError("the Ray cluster has no CPUs for workers")
    fitting = (t for t in range(max(cores), 0, -1) if sum(c // t for c in cores) >= workers)
    cpus = next(fitting, _fraction(workers, sum(cores)))
    return Allotment("cpu", cpus, 0, Share(threads=math.ceil(cpus), memory=cpus / max(cores)))


def _fraction(workers: int, units: int) -> float:
    """Rounded down to the four places that Ray counts, so that the parts never exceed a unit."""
    return 10_000 // math.ceil(workers / units) / 10_000
