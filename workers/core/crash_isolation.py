"""The worker's half of crash isolation: keeps apart requests that were on workers that died.

The next death then shows its cause. Only the worker can do this, as the requests may come from
different ingresses. But only a request's ingress ends its isolation, since until the ingress knows
of the end, it would blame a death on that request.
"""

from collections.abc import Callable
from dataclasses import dataclass

from kvtransfer.messages import Address
from workers.protocol.links import SILENCE_S
from workers.protocol.messages import CRASH_ATTRIBUTION_S, CRASHES_TO_ISOLATE, Generate

# An ingress may notice a broken link a whole silence after we do, and a tick or two.
COOLDOWN_S = SILENCE_S + CRASH_ATTRIBUTION_S + 1


@dataclass
class _IsolatedRequest:
    """A request with a crash count, which runs or waits for its turn."""

    ingress: Address
    message: Generate
    running: bool = False

    @property
    def runs_alone(self) -> bool:
        return self.message.crash_count >= CRASHES_TO_ISOLATE


class CrashIsolation:
    """Admits requests, and holds back those with a crash count until they may run.

    Requests with a count of one run together. One that has reached `CRASHES_TO_ISOLATE` runs beside
    no other that has a count. Requests with no count are never held back.
    """

    def __init__(self, start: Callable[[Address, Generate], None]) -> None:
        self._start = start
        self._isolated: dict[str, _IsolatedRequest] = {}
        self._in_cooldown = False
        self._cooldown_ends_s: float | None = None

    def __len__(self) -> int:
        return len(self._isolated)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._isolated

    @property
    def is_isolating(self) -> bool:
        """True while a request that must run alone is here, or may yet be blamed for a death."""
        return self._in_cooldown or any(isolated.runs_alone for isolated in self._isolated.values())

    def admit(self, ingress: Address, message: Generate) -> None:
        if message.crash_count:
            self._isolated[message.request.id] = _IsolatedRequest(ingress, message)
        else:
            self._start(ingress, message)

    def release(self, request_id: str) -> None:
        self._isolated.pop(request_id, None)

    def on_stopped(self, request_id: str, choice: int | None) -> None:
        if isolated := self._isolated.get(request_id):
            if choice is not None:
                isolated.message.outputs.pop(choice, None)
            if choice is None or not isolated.message.outputs:
                self.release(request_id)

    def on_ingress_lost(self, ingress: Address) -> None:
        if any(
            isolated.ingress == ingress and isolated.running and isolated.runs_alone
            for isolated in self._isolated.values()
        ):
            self._in_cooldown, self._cooldown_ends_s = True, None

    def on_tick(self, now_s: float) -> None:
        if self._in_cooldown:
            if self._cooldown_ends_s is None:
                # It is timed from here, since the last tick may be a long step ago.
                self._cooldown_ends_s = now_s + COOLDOWN_S
            self._in_cooldown = now_s < self._cooldown_ends_s

    def start_those_due(self) -> None:
        """Start waiting requests in order of arrival, so the running ones always come first."""
        if self._in_cooldown:
            return
        one_runs_alone = False
        for position, isolated in enumerate(self._isolated.values()):
            one_runs_alone |= isolated.runs_alone
            if position and one_runs_alone:
                return
            if not isolated.running:
                isolated.running = True
                self._start(isolated.ingress, isolated.message)
