"""Keeps apart the requests that were on workers that died, so that the next death names its cause.

Only the worker can do this: the suspects may come from different ingresses.
"""

from collections.abc import Callable
from dataclasses import dataclass

from kvtransfer.messages import Address
from workers.protocol import STRIKES_TO_RUN_ALONE, Generate


@dataclass
class _Suspect:
    ingress: Address
    message: Generate
    unsettled: set[int]  # choices that have neither given a token nor been stopped
    running: bool = False


class Probation:
    def __init__(self, start: Callable[[Address, Generate], None]) -> None:
        self._start = start
        self._suspects: dict[str, _Suspect] = {}

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._suspects

    def admit(self, ingress: Address, message: Generate) -> None:
        if message.strikes:
            self._suspects[message.request.id] = _Suspect(ingress, message, set(message.outputs))
        else:
            self._start(ingress, message)

    def settle(self, request_id: str, choice: int | None) -> None:
        if suspect := self._suspects.get(request_id):
            suspect.unsettled = set() if choice is None else suspect.unsettled - {choice}
            if not suspect.unsettled:
                del self._suspects[request_id]

    def start_those_due(self) -> None:
        """In order of arrival, so those that run are always the first."""
        most_strikes = 0
        for place, suspect in enumerate(self._suspects.values()):
            message = suspect.message
            most_strikes = max(most_strikes, message.strikes)
            if place and most_strikes >= STRIKES_TO_RUN_ALONE:
                return
            if not suspect.running:
                suspect.running = True
                message.outputs = {
                    c: t for c, t in message.outputs.items() if c in suspect.unsettled
                }
                self._start(suspect.ingress, message)
