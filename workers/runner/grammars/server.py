"""The fork server, which reads the vocabulary once, and the process that it forks for each call.

Threads would not do. llguidance holds the GIL while it reads a vocabulary or consumes a token,
and nothing can interrupt a compile or a mask.
"""

import contextlib
import gc
import os
import resource
import select
import signal
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import IO, NoReturn, TypeVar

import msgspec
from llguidance import LLTokenizer

from workers.runner.grammars.budget import Budget
from workers.runner.grammars.matchers import GrammarError, Matchers
from workers.runner.grammars.messages import LENGTH, Compile, Queries, Reply, frame
from workers.runner.grammars.vocabulary import load_vocabulary
from workers.system.deep_threads import deep_threads
from workers.system.freed_memory import return_freed_memory

T = TypeVar("T")


def serve(control: socket.socket, folder: Path, vocab_size: int, eos_tokens: list[int]) -> None:
    """Fork for each socket that comes over `control`, until the engine closes that or dies."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that none has to be reaped
    for stop in signal.SIGINT, signal.SIGTERM:  # a worker that is told to stop still drains
        signal.signal(stop, signal.SIG_IGN)
    vocabulary, fault = None, ""
    try:
        vocabulary = load_vocabulary(folder, vocab_size, eos_tokens)
    except Exception as error:  # the Rust libraries raise a bare Exception
        fault = f"the model's vocabulary cannot be read: {error}"
    return_freed_memory()
    gc.freeze()  # or each child's collections would copy the pages that it shares
    with tempfile.TemporaryFile() as slow_lane:
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as engine, contextlib.suppress(OSError):
                if vocabulary is None:
                    engine.sendall(frame(Reply(error=fault)))
                elif not os.fork():
                    control.close()
                    _GrammarProcess(engine, slow_lane).run(vocabulary)


class _GrammarProcess:
    """The forked process that compiles one API call's grammar, and computes its masks."""

    def __init__(self, engine: socket.socket, slow_lane: IO[bytes]) -> None:
        self._engine, self._incoming = engine, engine.makefile("rb")
        self._sending = threading.Lock()
        self._budget = Budget(slow_lane, self._fail)

    def run(self, vocabulary: LLTokenizer) -> NoReturn:
        """Answer queries, and exit as soon as the engine hangs up, even during a compile."""
        try:
            work = deep_threads(1, "grammar").submit(self._answer, vocabulary)
            work.add_done_callback(lambda _: os._exit(1))
            hang_up = select.poll()
            hang_up.register(self._engine, select.POLLRDHUP)
            hang_up.poll()
        finally:
            os._exit(0)

    def _answer(self, vocabulary: LLTokenizer) -> None:
        try:
            with self._budget.compiling():
                matchers = Matchers(vocabulary, self._receive(Compile))
            while True:
                self._send(self._reply(matchers, self._receive(Queries)))
        except GrammarError as error:
            self._fail(str(error))

    def _reply(self, matchers: Matchers, message: Queries) -> Reply:
        for sequence in message.ended:
            matchers.forget(sequence)
        queries, began_s = message.queries, time.thread_time()
        resumed_tokens = sum(len(q.new_tokens) for q in queries if q.sequence not in matchers)
        with self._budget.masking(len(queries), resumed_tokens):
            masks = [matchers.mask(query) for query in queries]
        return Reply(masks, time.thread_time() - began_s)

    def _receive(self, kind: type[T]) -> T:
        (length,) = LENGTH.unpack(self._incoming.read(LENGTH.size))
        return msgspec.msgpack.decode(self._incoming.read(length), type=kind)

    def _send(self, reply: Reply) -> None:
        with self._sending:
            self._engine.sendall(frame(reply))

    def _fail(self, reason: str) -> NoReturn:
        try:
            self._send(Reply(error=reason))
        finally:
            os._exit(0)


if __name__ == "__main__":
    vocab_size, *eos_tokens = map(int, sys.argv[2:])
    serve(socket.socket(fileno=0), Path(sys.argv[1]), vocab_size, eos_tokens)
