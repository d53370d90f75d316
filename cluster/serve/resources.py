"""Dividing a cluster's GPUs, or its cores, between the workers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from cluster.config import Config
from workers.config import Share
from workers.errors import StartupError
from workers.protocol import Role

Resources = Mapping[str, float]


@dataclass(frozen=True)
class Allotment:
    """What each worker of a role gets."""

    cpus: float
    gpus: float
    resource: str | None

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def bundle(self) -> dict[str, float]:
        amounts = {"CPU": self.cpus, "GPU": self.gpus, self.resource: 1}
        return {name: amount for name, amount in amounts.items() if name and amount}

    def share(self, node: Resources, host_bytes: int) -> Share:
        """A node in a container has less memory than its host."""
        memory = self.gpus or self.cpus / node["CPU"] * min(1, node["memory"] / host_bytes)
        return Share(threads=math.ceil(self.cpus) or 1, memory=memory)


def allot(config: Config, role: Role, nodes: Callable[[], Sequence[Resources]]) -> Allotment:
    """`nodes` is asked only for what the config leaves open, as they may be yet to start."""
    own, roles = config.roles[role], config.roles.values()
    cpus, gpus = own.cpus or 0, own.gpus or 0
    if not gpus and config.device != "cpu":
        count = sum(int(node.get("GPU", 0)) for node in nodes())
        if count or config.device == "cuda":
            # With no GPU in sight, assume that an autoscaler will bring one for each.
            workers = sum(settings.workers for settings in roles)
            gpus = _fraction(workers, count or workers)
    if not (gpus or cpus):
        cpus = _cores_for_each(sum(settings.most_workers for settings in roles), nodes())
    return Allotment(cpus, gpus, own.resource)


def require_room(config: Config, machine: Resources) -> None:
    """An embedded Ray gets no other node, and would wait for ever for what this one lacks."""
    for name in "prefill_resource", "decode_resource", "ingress_resource":
        if getattr(config, name):
            raise StartupError(f"{name} needs the address of a Ray cluster that has that resource")
    bundles = [
        allot(config, role, lambda: [machine]).bundle
        for role, settings in config.roles.items()
        for _ in range(settings.most_workers)
    ]
    for name in "CPU", "GPU":
        if (asked := round(sum(bundle.get(name, 0) for bundle in bundles), 4)) > machine[name]:
            raise StartupError(
                f"the workers would need {asked:g} {name}s, and this machine has {machine[name]:g}"
            )


def _cores_for_each(workers: int, nodes: Sequence[Resources]) -> float:
    cores = [count for node in nodes if (count := int(node.get("CPU", 0)))]
    if not cores:
        raise StartupError("the Ray cluster has no CPUs for workers")
    fitting = (t for t in range(max(cores), 0, -1) if sum(c // t for c in cores) >= workers)
    return next(fitting, _fraction(workers, sum(cores)))


def _fraction(workers: int, units: int) -> float:
    """Rounded down to the four places that Ray counts, so that the parts never exceed a unit."""
    return 10_000 // math.ceil(workers / units) / 10_000
