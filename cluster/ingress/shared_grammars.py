"""Sends a call's grammar to each worker once, however many of its prompts go there."""

from collections import Counter

from msgspec.structs import replace

from kvtransfer.messages import Address
from kvtransfer.transport import Outbox
from workers.protocol.messages import ForgetGrammar, KeepGrammar
from workers.protocol.requests import Request


class SharedGrammars:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._attempts = Counter[tuple[Address, str]]()  # that are open, by worker and call

    def on_attempt(self, worker: Address, request: Request) -> Request:
        """Returns the request as it is to be sent."""
        if not request.call:
            return request
        self._attempts[worker, request.call] += 1
        if self._attempts[worker, request.call] == 1:
            self._outbox.send(worker, KeepGrammar(request.call, request.grammar))
        return replace(request, grammar="")

    def on_attempt_ended(self, worker: Address, request: Request, is_alive: bool) -> None:
        if not request.call:
            return
        self._attempts[worker, request.call] -= 1
        if not self._attempts[worker, request.call]:
            del self._attempts[worker, request.call]
            if is_alive:
                self._outbox.send(worker, ForgetGrammar(request.call))
