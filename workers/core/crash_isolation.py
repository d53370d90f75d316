"""Keeps apart the requests that were on workers that died, so that the next death names its cause.

Only the worker can do this: the suspects may come from different ingresses. But only a suspect's
ingress ends its trial, since until that knows of the end, it would blame a death on the suspect.
"""

from collections.abc import Callable
from dataclasses import dataclass

from kvtransfer.messages import Address
from workers.protocol.links import SILENCE_S
from workers.protocol.messages import BLAME_S, STRIKES_TO_RUN_ALONE, Generate

# An ingress may notice a broken link a whole silence after we do, and a tick or two.
RECESS_S = SILENCE_S + BLAME_S + 1


@dataclass
class _Suspect:
    ingress: Address
    message: Generate
    running: bool = False

    @property
    def runs_alone(self) -> bool:
        return self.message.strikes >= STRIKES_TO_RUN_ALONE


class Probation:
    def __init__(self, start: Callable[[Address, Generate], None]) -> None:
        self._start = start
        self._suspects: dict[str, _Suspect] = {}
        self._in_recess = False
        self._recess_ends_s: float | None = None

    def __len__(self) -> int:
        return len(self._suspects)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._suspects

    @property
    def has_trial(self) -> bool:
        """One is waiting or running, or its ingress may yet blame a death on it."""
        return self._in_recess or any(suspect.runs_alone for suspect in self._suspects.values())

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
        if any(
            s.ingress == ingress and s.running and s.runs_alone for s in self._suspects.values()
        ):
            self._in_recess, self._recess_ends_s = True, None

    def on_tick(self, now_s: float) -> None:
        if self._in_recess:
            if self._recess_ends_s is None:  # timed from here: the last tick may be a long step ago
                self._recess_ends_s = now_s + RECESS_S
            self._in_recess = now_s < self._recess_ends_s

    def start_those_due(self) -> None:
        """In order of arrival, so those that run are always the first."""
        if self._in_recess:
            return
        one_runs_alone = False
        for place, suspect in enumerate(self._suspects.values()):
            one_runs_alone |= suspect.runs_alone
            if place and one_runs_alone:
                return
            if not suspect.running:
                suspect.running = True
                self._start(suspect.ingress, suspect.message)
