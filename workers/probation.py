"""Keeps apart the requests that were on workers that died, so that the next death names its cause.

Only the worker can do this: the suspects may come from different ingresses. But only a suspect's
ingress ends its trial, since until that knows of the end, it would blame a death on the suspect.
"""

from collections.abc import Callable
from dataclasses import dataclass

from kvtransfer.messages import Address
from workers.links import SILENCE_S
from workers.protocol import BLAME_S, STRIKES_TO_RUN_ALONE, Generate

# An ingress may notice a broken link a whole silence after we do, and a tick or two.
RECESS_S = SILENCE_S + BLAME_S + 1


@dataclass
class _Suspect:
    ingress: Address
    message: Generate
    running: bool = False


class Probation:
    def __init__(self, start: Callable[[Address, Generate], None]) -> None:
        self._start = start
        self._suspects: dict[str, _Suspect] = {}
        self._recess_is_due = False
        self._recess_ends_s = float("-inf")

    def __len__(self) -> int:
        return len(self._suspects)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._suspects

    def admit(self, ingress: Address, message: Generate) -> None:
        if message.strikes:
            self._suspects[message.request.id] = _Suspect(ingress, message)
        else:
            self._start(ingress, message)

    def release(self, request_id: str) -> None:
        self._suspects.pop(request_id, None)

    def on_stopped(self, request_id: str, choice: int | None) -> None:
        if suspect := self._suspects.get(request_id):
            if choice is not None:
                suspect.message.outputs.pop(choice, None)
            if choice is None or not suspect.message.outputs:
                self.release(request_id)

    def on_ingress_lost(self, ingress: Address) -> None:
        self._recess_is_due |= any(
            s.ingress == ingress and s.running and s.message.strikes >= STRIKES_TO_RUN_ALONE
            for s in self._suspects.values()
        )

    def on_tick(self, now_s: float, may_start: bool) -> None:
        if self._recess_is_due:  # timed from here: the last tick may be a long step ago
            self._recess_is_due, self._recess_ends_s = False, now_s + RECESS_S
        if may_start and now_s >= self._recess_ends_s:
            self._start_those_due()

    def _start_those_due(self) -> None:
        """In order of arrival, so those that run are always the first."""
        most_strikes = 0
        for place, suspect in enumerate(self._suspects.values()):
            most_strikes = max(most_strikes, suspect.message.strikes)
            if place and most_strikes >= STRIKES_TO_RUN_ALONE:
                return
            if not suspect.running:
                suspect.running = True
                self._start(suspect.ingress, suspect.message)
