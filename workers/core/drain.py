"""A worker's drain: it takes no new work, and stays for as long as its KV is of use to others."""

from collections.abc import Callable, Iterable

from kvtransfer.messages import Address
from kvtransfer.outbox import Outbox
from workers.protocol.messages import HotPrefix, Prefixes


class Drain:
    """Whether the worker is leaving, who evacuates its cache, and who has no more use for it."""

    def __init__(self, name: str, outbox: Outbox, prefixes: Callable[[], list[HotPrefix]]) -> None:
        self.has_begun = False
        self._name, self._outbox, self._prefixes = name, outbox, prefixes
        self._dismissed_by: set[Address] = set()
        # Every ingress volunteers to evacuate the cache. The first does, and the rest stand by.
        self._claimants: list[Address] = []
        self._is_evacuated = False

    def on_claim(self, ingress: Address) -> None:
        if self._is_evacuated:
            self._outbox.send(ingress, Prefixes(self._name, []))
            return
        self._claimants.append(ingress)
        if len(self._claimants) == 1:
            self._outbox.send(ingress, Prefixes(self._name, self._prefixes()))

    def on_dismissed(self, ingress: Address) -> None:
        self._dismissed_by.add(ingress)
        self._is_evacuated |= self._claimants[:1] == [ingress]
        self._withdraw(ingress)

    def on_ingress_lost(self, ingress: Address) -> None:
        """If it comes back, it will look at this worker afresh."""
        self._dismissed_by.discard(ingress)
        self._withdraw(ingress)

    def is_dismissed_by(self, ingresses: Iterable[Address]) -> bool:
        return self._dismissed_by.issuperset(ingresses)

    def _withdraw(self, ingress: Address) -> None:
        was_first = self._claimants[:1] == [ingress]
        self._claimants = [other for other in self._claimants if other != ingress]
        if was_first:
            others, self._claimants = self._claimants, []
            for other in others:
                self.on_claim(other)
