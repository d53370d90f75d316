"""Gathers a step's tokens, cache changes and load into one message for each ingress."""

from kvtransfer.layout import PoolId
from kvtransfer.messages import Address
from kvtransfer.transport import Outbox
from workers.cache.pool import BlockPool
from workers.protocol import CacheEvents, Load, Report
from workers.request import Output


class Reporter:
    def __init__(self, pools: dict[PoolId, BlockPool], outbox: Outbox) -> None:
        self._pools = pools
        self._outbox = outbox
        self._outputs: dict[Address, list[Output]] = {}
        self._load = Load()

    def subscribe(self, ingress: Address) -> None:
        self._outputs.setdefault(ingress, [])
        # It may include changes that the next events repeat, which does no harm.
        stored = {id: dict.fromkeys(pool.by_hash, True) for id, pool in self._pools.items()}
        snapshot = CacheEvents(stored, is_snapshot=True)
        self._outbox.send(ingress, Report([], self._load, snapshot))

    def unsubscribe(self, ingress: Address) -> None:
        self._outputs.pop(ingress, None)

    def add(self, ingress: Address, output: Output) -> None:
        self._outputs.setdefault(ingress, []).append(output)

    def report(self, load: Load) -> None:
        events = None
        if changes := {id: c for id, pool in self._pools.items() if (c := pool.take_changes())}:
            events = CacheEvents(changes)
        for ingress, outputs in self._outputs.items():
            if outputs or events or load != self._load:
                self._outbox.send(ingress, Report(outputs, load, events))
                self._outputs[ingress] = []
        self._load = load
