"""A whole worker, without Ray: the core, joined to a device, a mailbox and NIXL."""

import contextlib
import os
import queue
import secrets
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from kvtransfer.messages import Address
from kvtransfer.nixl_transport import NixlTransport
from kvtransfer.processes import is_live_neighbour, own_process
from kvtransfer.transport import Transport
from workers.assembly import Assembly, cuda_major
from workers.core import Host, WorkerCore
from workers.decoding.grammars import Grammars
from workers.host_memory import HostMemory
from workers.links import Disconnected
from workers.mailbox import Mailbox
from workers.protocol import Role, ToWorker, WorkerInfo
from workers.scheduling.step import StepResult

IDLE_TICK_S = 0.1
LINGER_SHARE = 0.1  # of the step before


class EngineFailed(Exception):
    """The worker cannot go on safely, and must be replaced."""


class Engine:
    """Other threads only queue events. All else happens on the thread that calls `tick`."""

    def __init__(self, assembly: Assembly, role: Role, host: str) -> None:
        name, backend = f"{role}-{secrets.token_hex(4)}", assembly.backend
        self._runner = assembly.runner
        self._backend = backend
        self._ticks = 0
        self._in_flight: deque[Callable[[], StepResult]] = deque()
        self._step_began_s = 0.0
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.transport: Transport = NixlTransport(
            name,
            assembly.regions(),
            report=lambda event: self._events.put(partial(self.core.on_transport, event)),
            cuda_major=cuda_major(backend.device),
        )
        wake = partial(self._events.put, lambda: None)
        self._grammars = grammars = Grammars(assembly.folder, assembly.limits, wake)
        memory, process = self.transport.memory, own_process()
        here = Host(memory, process, is_live_neighbour, grammars.new_guides, time.monotonic)
        self.core = WorkerCore(name, assembly.layout, assembly.capacity, here)
        self._host_memory = HostMemory(
            backend,
            assembly.runner.pools,
            assembly.host_pools,
            report=lambda outcome: self._events.put(partial(self._on_host_copied, outcome)),
        )
        self._mailbox = Mailbox[ToWorker](name, host, ToWorker, self.deliver)
        self.status = self.core.status()  # replaced whole, so any thread may read it
        self.info = WorkerInfo(
            address=self._mailbox.address,
            role=role,
            node=host,
            pid=os.getpid(),
            device=backend.device.type,
            dtype=assembly.layout.dtype,
            kernels=backend.kernels,
            transport="NIXL over UCX",
            capacity=assembly.capacity,
            limits=assembly.limits,
            token_bytes=assembly.layout.token_bytes(),
        )

    @property
    def progress(self) -> int:
        """It keeps rising unless the engine hangs, also when idle and during a long step."""
        return self._ticks + self._backend.progress

    def deliver(self, peer: Address, message: ToWorker | Disconnected) -> None:
        self._events.put(partial(self._on_message, peer, message))

    def drain(self) -> None:
        self._events.put(self.core.drain)

    def run(self) -> None:
        """Returns once drained."""
        while True:
            busy = self.tick()
            if self.core.drained:  # only after a tick, which sends the last words
                return
            if not busy:
                self.wait()

    def wait(self) -> None:
        """Sleep until there is news, or it is time to look at the deadlines."""
        with contextlib.suppress(queue.Empty):
            self._events.get(timeout=IDLE_TICK_S)()

    def tick(self) -> bool:
        """Launch a step, then digest the one before. False if there was neither."""
        self._ticks += 1
        self._mailbox.check()
        for _ in range(self._events.qsize()):
            self._events.get()()
        # After the events: news that waited out a long step comes before the deadlines it meets.
        self.core.on_tick(time.monotonic())
        step = self.core.scheduler.schedule()
        if not self.core.may_stay_silent:
            self._flush()
        if step:
            if not self._in_flight:
                self._step_began_s = time.monotonic()
            self._in_flight.append(self._runner.launch(step))
        elif not self._in_flight:
            return False
        if not step or len(self._in_flight) == self._backend.steps_in_flight:
            # Blocks are staged for sending only here, after their kernels have run.
            result, ended_s = self._in_flight.popleft()(), time.monotonic()
            seconds, was_waiting = ended_s - self._step_began_s, self.core.awaits_last_writes
            self.core.on_step(result, seconds)
            self._step_began_s = ended_s  # of the next, if it is in flight
            self._flush()
            if self.core.awaits_last_writes and not was_waiting:  # a slow link is not waited for
                self._linger(ended_s + LINGER_SHARE * seconds)
        return True

    def close(self) -> None:
        self._mailbox.close()
        self.transport.close()
        self._host_memory.close()
        self._grammars.close()

    def _linger(self, until_s: float) -> None:
        """Or a hand-off's end, and so its first token, would wait for the next step."""
        with contextlib.suppress(queue.Empty):
            while self.core.awaits_last_writes and (left_s := until_s - time.monotonic()) > 0:
                self._events.get(timeout=left_s)()
        self._flush()

    def _on_message(self, peer: Address, message: ToWorker | Disconnected) -> None:
        self.core.on_message(peer, message)
        if isinstance(message, Disconnected):
            self.transport.forget(peer)

    def _on_host_copied(self, outcome: float | Exception) -> None:
        if isinstance(outcome, Exception):
            raise EngineFailed("a copy to or from host memory failed") from outcome
        self.core.on_host_copied(outcome)

    def _flush(self) -> None:
        for copy in self.core.host_tier.take_copies():
            self._host_memory.start(copy)
        outbox = self.core.take_outbox()
        self.status = self.core.status()  # before sending, so it is never older than a response
        if outbox.fatal:
            raise EngineFailed(outbox.fatal)
        if outbox.replace_agent:
            self.transport.replace_agent()
        for write in outbox.writes:
            self.transport.write(write)
        for to, message in outbox.messages:
            self._mailbox.send(to, message)
