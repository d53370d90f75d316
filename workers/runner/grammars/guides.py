"""The engine's side of grammars: a guide for each sequence, and a process for each call.

A step waits briefly for the masks of a quick grammar, which so keeps its drafts and its place in
every step. The masks of a slow one are asked for between steps, and its sequences sit out until
they come.
"""

import select
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

from workers.core.scheduler.sampling import Guide
from workers.core.scheduler.sequence import Sequence
from workers.protocol.messages import ModelLimits
from workers.protocol.requests import Request
from workers.runner.grammars.messages import Compile, Queries, Query, Reply
from workers.runner.grammars.processes import Channel, ForkServer

QUICK_S = 0.025  # of CPU time, for a call's masks of one step
WAIT_S = 0.05  # of a step, for its masks
WAIT_PER_CALL_S = 0.001
MAX_WAIT_S = 0.2
EAGER_CALLS = 64  # beyond these, a call gets no process while it is only queued


@dataclass(slots=True)
class _PendingMask:
    """A mask that has been asked for."""

    has_come: bool = False
    mask: bytes | None = None


class Grammars:
    """Owns a worker's grammar processes. Only the engine's thread may call it."""

    def __init__(self, folder: Path, limits: ModelLimits) -> None:
        self._server = ForkServer(folder, limits)
        self._calls: dict[str, _GrammarClient] = {}
        self._busy: dict[_GrammarClient, None] = {}  # those with something to send or to receive
        self._deadline_s: float | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._busy)

    def warm_up(self) -> None:
        """Have the vocabulary read now, so that the first grammar need not wait for that."""
        self._server.start()

    def new_guides(self, request: Request, sequences: list[Sequence]) -> list[Guide]:
        name, sampling = request.grammar_id or request.id, request.sampling
        if not (call := self._calls.get(name)):
            asked = Compile(request.grammar, sampling.allowed_tokens, sampling.bad_words)
            call = self._calls[name] = _GrammarClient(name, asked)
        guides = [ProcessGuide(self, call, sequence) for sequence in sequences]
        if call.channel or len(self._calls) <= EAGER_CALLS:
            guides[0].prepare()
        return list(guides)

    def send(self) -> None:
        """Send what has been asked, as far as the sockets take it."""
        for call in list(self._busy):
            call.send(self._server)
            if not call.is_busy:
                del self._busy[call]

    def receive(self, timeout_s: float = 0.0) -> None:
        """Take the masks that have come, or that come first within the timeout."""
        if not self._busy:
            return
        poll, calls = select.poll(), {}
        for call in self._busy:
            if channel := call.channel:
                calls[channel.socket.fileno()] = call
                poll.register(channel.socket, select.POLLIN | select.POLLOUT * bool(channel.unsent))
        for descriptor, _ in poll.poll(1000 * timeout_s):
            calls[descriptor].receive()
            if not calls[descriptor].is_busy:
                del self._busy[calls[descriptor]]

    def close(self) -> None:
        for call in self._calls.values():
            call.close()
        self._server.close()

    def ask(self, call: "_GrammarClient", query: Query) -> _PendingMask:
        self._busy[call], self._deadline_s = None, None
        return call.ask(query)

    def wait_for(self, call: "_GrammarClient", pending: _PendingMask) -> None:
        """All that were asked for together have one deadline."""
        if self._deadline_s is None:
            wait_s = min(MAX_WAIT_S, WAIT_S + WAIT_PER_CALL_S * len(self._busy))
            self._deadline_s = time.monotonic() + wait_s
        while not (pending.has_come or call.error):
            if (left_s := self._deadline_s - time.monotonic()) <= 0:
                return
            self.send()
            self.receive(left_s)

    def leave(self, call: "_GrammarClient", sequence: int) -> None:
        call.leave(sequence)
        if not call.sequences:
            call.close()
            del self._calls[call.name]
            self._busy.pop(call, None)


class _GrammarClient:
    """The link to the process of one API call's requests, which all end if their grammar fails."""

    def __init__(self, name: str, asked: Compile) -> None:
        self.name, self._compile = name, asked
        self.channel: Channel | None = None
        self.sequences: set[int] = set()
        self.is_quick = True
        self.error = ""
        self._numbers = count()
        self._unsent: list[tuple[Query, _PendingMask]] = []
        self._ended: list[int] = []
        self._awaited = deque[list[_PendingMask]]()

    @property
    def is_busy(self) -> bool:
        return not self.error and bool(self._unsent or self._awaited)

    def join(self) -> int:
        self.sequences.add(sequence := next(self._numbers))
        return sequence

    def leave(self, sequence: int) -> None:
        self.sequences.remove(sequence)
        self._ended.append(sequence)

    def ask(self, query: Query) -> _PendingMask:
        self._unsent.append((query, pending := _PendingMask()))
        return pending

    def send(self, server: ForkServer) -> None:
        if self.error or not (channel := self.channel or self._connect(server)):
            return
        if unsent := [pair for pair in self._unsent if pair[0].sequence in self.sequences]:
            channel.put(Queries([query for query, _ in unsent], self._ended))
            self._awaited.append([pending for _, pending in unsent])
            self._ended = []
        self._unsent = []
        if channel.unsent:
            channel.flush()

    def receive(self) -> None:
        assert self.channel
        for reply in self.channel.receive():
            if reply.error:
                self.error = reply.error
                self.close()
                return
            self._take(reply)

    def close(self) -> None:
        if self.channel:
            self.channel.socket.close()
            self.channel = None

    def _connect(self, server: ForkServer) -> Channel | None:
        try:
            self.channel = server.fork()
            self.channel.put(self._compile)
        except BlockingIOError:
            pass  # the next `send` tries again
        except OSError as error:
            self.error = f"its process cannot be started: {error}"
        return self.channel

    def _take(self, reply: Reply) -> None:
        self.is_quick = reply.cpu_s <= QUICK_S
        for pending, mask in zip(self._awaited.popleft(), reply.masks, strict=True):
            pending.has_come, pending.mask = True, mask


class ProcessGuide:
    """A `Guide` whose parser state is in its call's process."""

    def __init__(self, grammars: Grammars, call: _GrammarClient, sequence: Sequence) -> None:
        self._grammars, self._call, self._number = grammars, call, call.join()
        self._tokens, self._sent = sequence.tokens, sequence.prompt_tokens
        self._prepared: tuple[int, _PendingMask] | None = None  # with the length that it is for
        self._is_behind = True  # until it has sampled with a prepared mask

    @property
    def is_quick(self) -> bool:
        return self._call.is_quick and not (self._is_behind or self.error)

    @property
    def error(self) -> str:
        return self._call.error

    def prepare(self) -> bool:
        if self.error:
            return False
        if not (self._prepared and self._prepared[0] == len(self._tokens)):
            self._prepared = len(self._tokens), self._ask([])
        return self._prepared[1].has_come

    def request_mask(self, unseen: list[int]) -> Callable[[], bytes | None]:
        prepared, self._prepared = self._prepared, None
        is_prepared = prepared and prepared[0] == len(self._tokens) and not unseen
        self._is_behind = False
        return partial(self._mask, prepared[1] if prepared and is_prepared else self._ask(unseen))

    def close(self) -> None:
        self._grammars.leave(self._call, self._number)

    def _ask(self, unseen: list[int]) -> _PendingMask:
        new_tokens, self._sent = self._tokens[self._sent :], len(self._tokens)
        return self._grammars.ask(self._call, Query(self._number, new_tokens, unseen))

    def _mask(self, pending: _PendingMask) -> bytes | None:
        self._grammars.wait_for(self._call, pending)
        self._is_behind |= pending.mask is None
        return pending.mask
