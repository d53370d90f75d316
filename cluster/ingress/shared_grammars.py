"""Sends a call's grammar to each worker once, however many of its prompts go there."""

from collections import Counter

from msgspec.structs import replace

from kvtransfer.messages import Address
from kvtransfer.outbox import Outbox
from workers.protocol.messages import ForgetGrammar, KeepGrammar
from workers.protocol.requests import Request


class SharedGrammars:
    """Tracks which workers hold each API call's grammar, and tells them when to drop it."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._attempts = Counter[tuple[Address, str]]()  # open attempts, by worker and call

    def on_attempt(self, worker: Address, request: Request) -> Request:
        """Send the grammar if the worker lacks it, and return the request without it."""
        if not request.grammar_id:
            return request
        self._attempts[worker, request.grammar_id] += 1
        if self._attempts[worker, request.grammar_id] == 1:
            self._outbox.send(worker, KeepGrammar(request.grammar_id, request.grammar))
        return replace(request, grammar="")

    def on_attempt_ended(self, worker: Address, request: Request, is_alive: bool) -> None:
        if not request.grammar_id:
            return
        self._attempts[worker, request.grammar_id] -= 1
        if not self._attempts[worker, request.grammar_id]:
            del self._attempts[worker, request.grammar_id]
            if is_alive:
                self._outbox.send(worker, ForgetGrammar(request.grammar_id))
