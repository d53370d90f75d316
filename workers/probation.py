"""Keeps apart the requests that were on workers that died, so that the next death names its cause.

Only the worker can do this: the suspects may come from different ingresses.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvtransfer.messages import Address
from workers.protocol import STRIKES_TO_RUN_ALONE, Generate
from workers.request import Output


class Trial:
    """The tokens that each choice must yet give, or else end, to clear its request."""

    def __init__(self, choices: Iterable[int], tokens: int) -> None:
        self.owed = dict.fromkeys(choices, tokens)

    def on_output(self, output: Output) -> None:
        if output.choice in self.owed:
            self.owed[output.choice] -= len(output.samples)
            if output.finish or self.owed[output.choice] <= 0:
                del self.owed[output.choice]


@dataclass
class _Suspect:
    ingress: Address
    message: Generate
    trial: Trial
    running: bool = False


class Probation:
    def __init__(self, start: Callable[[Address, Generate], None]) -> None:
        self._start = start
        self._suspects: dict[str, _Suspect] = {}

    def __len__(self) -> int:
        return len(self._suspects)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._suspects

    def admit(self, ingress: Address, message: Generate) -> None:
        if message.strikes:
            trial = Trial(message.outputs, message.trial_tokens)
            self._suspects[message.request.id] = _Suspect(ingress, message, trial)
        else:
            self._start(ingress, message)

    def on_output(self, output: Output) -> None:
        if suspect := self._suspects.get(output.request):
            suspect.trial.on_output(output)
            if not suspect.trial.owed:
                del self._suspects[output.request]

    def on_stopped(self, request_id: str, choice: int | None) -> None:
        if suspect := self._suspects.get(request_id):
            if choice is not None:
                suspect.message.outputs.pop(choice, None)
                suspect.trial.owed.pop(choice, None)
            if choice is None or not suspect.trial.owed:
                del self._suspects[request_id]

    def start_those_due(self) -> None:
        """In order of arrival, so those that run are always the first."""
        most_strikes = 0
        for place, suspect in enumerate(self._suspects.values()):
            most_strikes = max(most_strikes, suspect.message.strikes)
            if place and most_strikes >= STRIKES_TO_RUN_ALONE:
                return
            if not suspect.running:
                suspect.running = True
                self._start(suspect.ingress, suspect.message)
