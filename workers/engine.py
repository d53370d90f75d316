"""A whole worker, without Ray: the core, joined to a device, a mailbox and NIXL."""

import os
import queue
import secrets
from collections import deque
from collections.abc import Callable
from functools import partial

import torch

from kvtransfer.messages import Address
from kvtransfer.nixl_transport import NixlTransport
from kvtransfer.transport import Transport
from workers.assembly import Assembly
from workers.core import WorkerCore
from workers.mailbox import Mailbox
from workers.protocol import PeerLost, Role, ToWorker, WorkerInfo
from workers.scheduling.step import StepResult


class Engine:
    """Other threads only queue events. All else happens on the thread that calls `tick`."""

    def __init__(self, assembly: Assembly, role: Role, host: str) -> None:
        name, backend = f"{role}-{secrets.token_hex(4)}", assembly.backend
        self._runner = assembly.runner
        self._depth = backend.steps_in_flight
        self._in_flight: deque[Callable[[], StepResult]] = deque()
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.transport: Transport = NixlTransport(
            name,
            assembly.regions(),
            report=lambda ended: self._events.put(partial(self.core.on_write_ended, ended)),
            cuda_major=_cuda_major(backend.device),
        )
        self.core = WorkerCore(name, assembly.layout, assembly.capacity, self.transport.memory)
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
        )

    def deliver(self, peer: Address, message: ToWorker) -> None:
        self._events.put(partial(self._on_message, peer, message))

    def run(self) -> None:
        while True:
            if not self.tick():
                self._events.get()()

    def tick(self) -> bool:
        """Launch a step, then digest the one before. False if there was neither."""
        for _ in range(self._events.qsize()):
            self._events.get()()
        step = self.core.scheduler.schedule()
        self._flush()
        if step:
            self._in_flight.append(self._runner.launch(step))
        elif not self._in_flight:
            return False
        if not step or len(self._in_flight) == self._depth:
            # Blocks are staged for sending only here, after their kernels have run.
            self.core.scheduler.apply(self._in_flight.popleft()())
            self._flush()
        return True

    def close(self) -> None:
        self._mailbox.close()
        self.transport.close()

    def _on_message(self, peer: Address, message: ToWorker) -> None:
        self.core.on_message(peer, message)
        if isinstance(message, PeerLost):
            self._flush()
            self._mailbox.forget(message.peer)
            self.transport.forget(message.peer)

    def _flush(self) -> None:
        self.status = self.core.status()  # first, so that it is never older than a response
        outbox = self.core.take_outbox()
        for write in outbox.writes:
            self.transport.write(write)
        for to, message in outbox.messages:
            self._mailbox.send(to, message)


def _cuda_major(device: torch.device) -> int:
    """NIXL has a build for each CUDA. The one for 12 serves host memory too."""
    return int(str(torch.version.cuda).partition(".")[0]) if device.type == "cuda" else 12
