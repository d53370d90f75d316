"""Gathers a step's tokens, cache changes and load into one message for each ingress."""

from kvtransfer.layout import PoolId
from kvtransfer.messages import Address
from kvtransfer.transport import Outbox
from workers.core.cache.pool import BlockPool
from workers.protocol.latency import LatencyModel
from workers.protocol.messages import CacheEvents, Report, WorkerLoad
from workers.protocol.requests import Output

Pools = dict[PoolId, BlockPool]


class Reporter:
    def __init__(self, device: Pools, host: Pools, outbox: Outbox) -> None:
        self._tiers = device, host
        self._outbox = outbox
        self._outputs: dict[Address, list[Output]] = {}
        self.load = WorkerLoad()
        self._latency = LatencyModel()

    @property
    def ingresses(self) -> list[Address]:
        return list(self._outputs)

    @property
    def planner(self) -> str:
        """Every worker names the same ingress, as long as they all reach the same ones."""
        return min((ingress.name for ingress in self._outputs), default="")

    def subscribe(self, ingress: Address) -> None:
        self._outputs.setdefault(ingress, [])
        # It may include changes that the next events repeat, which does no harm.
        device, host = (
            {id: dict.fromkeys(pool.by_hash, True) for id, pool in tier.items()}
            for tier in self._tiers
        )
        snapshot = CacheEvents(device, host, is_snapshot=True)
        self._outbox.send(ingress, Report([], self.load, snapshot, self._latency))

    def unsubscribe(self, ingress: Address) -> None:
        self._outputs.pop(ingress, None)

    def outputs_for(self, ingress: Address) -> list[Output]:
        """What is added to it goes with the next report, until the ingress is unsubscribed."""
        return self._outputs.setdefault(ingress, [])

    def add(self, ingress: Address, output: Output) -> None:
        self.outputs_for(ingress).append(output)

    def report(self, load: WorkerLoad, latency: LatencyModel) -> None:
        device, host = (
            {id: changes for id, pool in tier.items() if (changes := pool.take_changes())}
            for tier in self._tiers
        )
        events = CacheEvents(device, host) if device or host else None
        new_latency = latency if latency != self._latency else None
        for ingress, outputs in self._outputs.items():
            if outputs or events or new_latency or load != self.load:
                self._outbox.send(ingress, Report(outputs.copy(), load, events, new_latency))
                outputs.clear()
        self.load, self._latency = load, latency
