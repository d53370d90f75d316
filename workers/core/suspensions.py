"""Stops a stream that is migrating, with no token lost and its KV in the cache."""

from collections.abc import Callable
from typing import NamedTuple

from kvtransfer.messages import Address
from workers.core.scheduler.group import SequenceGroup


class _Suspension(NamedTuple):
    """A request that is to stop, and the ingress that waits to hear of it."""

    ingress: Address
    group: SequenceGroup | None


class Suspensions:
    """Unlike an abort, a suspension lets the step under way end, and is confirmed."""

    def __init__(
        self, abort: Callable[[str], None], confirm: Callable[[Address, str], None]
    ) -> None:
        self._abort, self._confirm = abort, confirm
        self._open: dict[str, _Suspension] = {}

    def __len__(self) -> int:
        return len(self._open)

    def add(self, ingress: Address, request_id: str, group: SequenceGroup | None) -> None:
        self._open[request_id] = _Suspension(ingress, group)
        if not (group and any(sequence.in_flight for sequence in group.sequences)):
            self._advance(request_id)

    def on_step(self) -> None:
        for request_id in list(self._open):
            self._advance(request_id)

    def on_ingress_lost(self, ingress: Address) -> None:
        self._open = {id: own for id, own in self._open.items() if own.ingress != ingress}

    def _advance(self, request_id: str) -> None:
        ingress, group = self._open[request_id]
        self._abort(request_id)
        # A sequence's last recurrent state is cached only as it gives up its blocks.
        if not (group and group.sequences):
            del self._open[request_id]
            self._confirm(ingress, request_id)
