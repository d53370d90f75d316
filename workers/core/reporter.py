"""Gathers a step's tokens, cache changes and load into one message for each ingress."""

from itertools import count

from kvtransfer.layout import PoolId
from kvtransfer.messages import Address
from kvtransfer.outbox import Outbox
from workers.core.cache.disk_tier import DiskTier
from workers.core.cache.pool import BlockPool
from workers.protocol.latency import LatencyModel
from workers.protocol.messages import CacheEvents, Report, WorkerLoad
from workers.protocol.requests import Output, PrefillNotice, TokenColumns

Pools = dict[PoolId, BlockPool]
DISK_HASHES_PER_REPORT = 8192  # of a snapshot, which would stall the streams if it came whole


class Reporter:
    """Keeps the outputs for each subscribed ingress until the next report."""

    def __init__(self, device: Pools, host: Pools, disk: DiskTier, outbox: Outbox) -> None:
        self._tiers, self._disk = (device, host), disk
        self._outbox = outbox
        self._outputs: dict[Address, list[Output | TokenColumns]] = {}
        self._prefills: dict[Address, list[PrefillNotice]] = {}
        self._suspended: dict[Address, list[str]] = {}
        self._unsent: dict[Address, dict[PoolId, list[bytes]]] = {}  # of the disk's snapshot
        self._addresses: dict[int, Address] = {}  # the slot table knows ingresses by number
        self._numbers: dict[Address, int] = {}
        self._new_numbers = count()
        self.load = WorkerLoad()
        self._latency = LatencyModel()

    @property
    def ingresses(self) -> list[Address]:
        return list(self._outputs)

    @property
    def planner(self) -> str:
        """The ingress whose role changes count. Every worker names the same, far as it can tell."""
        return min((ingress.name for ingress in self._outputs), default="")

    def subscribe(self, ingress: Address) -> None:
        self._outputs.setdefault(ingress, [])
        # It may include changes that the next events repeat, which does no harm.
        device, host = (
            {id: dict.fromkeys(pool.by_hash, True) for id, pool in tier.items()}
            for tier in self._tiers
        )
        self._unsent[ingress] = {id: list(own) for id, own in self._disk.stored.items() if own}
        disk = self._more_of_the_disk(ingress)
        snapshot = CacheEvents(device, host, is_snapshot=True, disk=disk)
        self._outbox.send(ingress, Report([], self.load, snapshot, self._latency))

    def unsubscribe(self, ingress: Address) -> None:
        self._outputs.pop(ingress, None)
        self._prefills.pop(ingress, None)
        self._suspended.pop(ingress, None)
        self._unsent.pop(ingress, None)
        if ingress in self._numbers:
            del self._addresses[self._numbers.pop(ingress)]

    def number_of(self, ingress: Address) -> int:
        """The number under which `add` takes outputs for an ingress, until it is unsubscribed."""
        if ingress not in self._numbers:
            self._numbers[ingress] = number = next(self._new_numbers)
            self._addresses[number] = ingress
            self._outputs.setdefault(ingress, [])
        return self._numbers[ingress]

    def add(self, ingress: int, output: Output | TokenColumns) -> None:
        self._outputs[self._addresses[ingress]].append(output)

    def add_prefill(self, ingress: int, notice: PrefillNotice) -> None:
        self._prefills.setdefault(self._addresses[ingress], []).append(notice)

    def add_suspended(self, ingress: Address, request_id: str) -> None:
        self._outputs.setdefault(ingress, [])
        self._suspended.setdefault(ingress, []).append(request_id)

    def report(self, load: WorkerLoad, latency: LatencyModel) -> None:
        device, host = _take_changes(self._tiers[0]), _take_changes(self._tiers[1])
        disk = self._disk.take_changes()
        events = CacheEvents(device, host, disk=disk) if device or host or disk else None
        new_latency = latency if latency != self._latency else None
        for ingress, outputs in self._outputs.items():
            prefills, suspended = self._prefills.pop(ingress, []), self._suspended.pop(ingress, [])
            if self._unsent.get(ingress):
                more = CacheEvents({}, disk=self._more_of_the_disk(ingress))
                self._outbox.send(ingress, Report([], load, more))
            if outputs or prefills or suspended or events or new_latency or load != self.load:
                report = Report(outputs.copy(), load, events, new_latency, prefills, suspended)
                self._outbox.send(ingress, report)
                outputs.clear()
        self.load, self._latency = load, latency

    def _more_of_the_disk(self, ingress: Address) -> dict[PoolId, dict[bytes, bool]]:
        unsent, more = self._unsent[ingress], {}
        for id, hashes in list(unsent.items()):
            stored = self._disk.stored[id]
            more[id] = {own: own in stored for own in hashes[-DISK_HASHES_PER_REPORT:]}
            del hashes[-DISK_HASHES_PER_REPORT:]
            if not hashes:
                del unsent[id]
        return more


def _take_changes(pools: Pools) -> dict[PoolId, dict[bytes, bool]]:
    return {id: changes for id, pool in pools.items() if (changes := pool.take_changes())}
