"""A whole worker, without Ray: the core, joined to a device, a mailbox, NIXL and its ranks."""

import os
import secrets
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from kvtransfer.messages import Address
from kvtransfer.processes import is_alive_on_this_host, own_process
from kvtransfer.slicing import SlicedTransport
from kvtransfer.transport import TransportEvent
from workers.core.cache.disk_tier import DiskEvent
from workers.core.events import Urgency, urgency_of
from workers.core.scheduler.step import StepResult
from workers.core.worker import Environment, WorkerCore
from workers.engine.disk import open_disk
from workers.engine.inbox import Inbox
from workers.engine.prefault import Prefaulter
from workers.protocol.links import Disconnected
from workers.protocol.mailbox import Mailbox
from workers.protocol.messages import PeerLost, Role, ToWorker, WorkerInfo
from workers.runner.disk.store import DiskFailed
from workers.runner.grammars.guides import Grammars
from workers.runner.host_memory import HostCopyEnded
from workers.runner.parallel.follower import RankEvent, lead
from workers.runner.parallel.rank import LoadedRank

IDLE_TICK_S = 0.1
MASK_TICK_S = 0.002  # how long other events may wait while the engine waits for a grammar's masks


class EngineFailed(Exception):
    """The worker cannot go on safely, and must be replaced."""


class Engine:
    """A worker's loop. Other threads only put events in its `Inbox`."""

    def __init__(self, loaded: LoadedRank, role: Role, host: str) -> None:
        name, backend = f"{role}-{secrets.token_hex(4)}", loaded.backend
        self._runner = loaded.runner
        self._backend = backend
        self._ticks = 0
        self._in_flight: deque[Callable[[], StepResult]] = deque()
        self._step_began_s = 0.0
        self._inbox = Inbox(self._flush)
        self.transport = loaded.transport(name, partial(self._post_event, 0))
        self._host_memory = loaded.host_memory(partial(self._post_event, 0))
        self._followers = followers = lead(loaded, self._post_event)
        self._disk = open_disk(loaded, self._host_memory, followers, self._post_disk_event)
        self._host_copies = [0] * loaded.rank_info.tp_size  # that each rank has made
        self._transports = SlicedTransport(
            [self.transport, *followers],
            [loaded.slices, *(follower.slices for follower in followers)],
            report=lambda event: self.core.on_transport(event),
        )
        self._grammars = grammars = Grammars(loaded.folder, loaded.limits)
        if backend.device.type == "cuda":
            grammars.warm_up()
        pids = tuple(follower.pid for follower in followers)
        agent_metadata, process = (
            self._transports.agent_metadata,
            replace(own_process(), followers=pids),
        )
        here = Environment(
            agent_metadata, process, is_alive_on_this_host, time.monotonic, grammars.new_guides
        )
        self.core = WorkerCore(name, loaded.layout, loaded.capacity, here)
        pools = [(pool, loaded.runner.pools[id]) for id, pool in self.core.scheduler.pools.items()]
        self._prefaulter = Prefaulter(pools if loaded.has_lazy_pools else [])
        self._mailbox = Mailbox[ToWorker](name, host, ToWorker, self.deliver)
        self.status = self.core.status()  # replaced whole, so any thread may read it
        self.info = WorkerInfo(
            address=self._mailbox.address,
            role=role,
            node=host,
            pid=os.getpid(),
            device=backend.device.type,
            dtype=loaded.layout.dtype,
            kernels=backend.kernels,
            transport="NIXL over UCX",
            capacity=loaded.capacity,
            limits=loaded.limits,
            token_bytes=loaded.layout.token_bytes(),
            followers=pids,
            drain_timeout_s=loaded.config.drain_timeout_s,
        )

    @property
    def progress(self) -> int:
        """A count that rises unless the engine hangs, also when idle or in a long step."""
        return self._ticks + self._backend.progress

    def deliver(self, peer: Address, message: ToWorker | Disconnected) -> None:
        self._inbox.put(partial(self._on_message, peer, message), urgency_of(message))

    def drain(self) -> None:
        self._inbox.put(self.core.drain)

    def run(self) -> None:
        """Returns once drained."""
        while True:
            busy = self.tick()
            if self.core.drained:  # only after a tick, which sends the last messages
                return
            if not busy:
                self.wait()

    def wait(self) -> None:
        """Sleep until there is an event, or it is time to look at the deadlines."""
        if self._grammars.is_busy:
            self._grammars.receive(MASK_TICK_S)
        else:
            self._inbox.wait(IDLE_TICK_S)

    def tick(self) -> bool:
        """Launch a step, then apply the one before. False if there was neither."""
        self._ticks += 1
        self._mailbox.check()
        self._inbox.handle_queued()
        # After the events, since one that waited out a long step may meet a deadline.
        self.core.on_tick(time.monotonic())
        self._grammars.receive()
        step = self.core.scheduler.schedule()
        self._grammars.send()
        if not self.core.can_skip_report:
            self._flush()
        if not step and not self._in_flight:
            return False
        if not self._in_flight:
            self._step_began_s = time.monotonic()
        with self._inbox:  # meanwhile, its thread has the core
            if step:
                self._in_flight.append(self._runner.launch(step))
                if len(self._in_flight) < self._backend.steps_in_flight:
                    return True
            result, ended_s = self._in_flight.popleft()(), time.monotonic()
        # Blocks are staged for sending only here, after their kernels have run.
        self.core.on_step(result, ended_s - self._step_began_s)
        self._step_began_s = ended_s  # of the next, if it is in flight
        self._flush()
        return True

    def close(self) -> None:
        self._inbox.close()
        self._prefaulter.close()
        self._mailbox.close()
        self._transports.close()
        self._host_memory.close()
        if self._disk:
            self._disk.close()
        self._grammars.close()

    def _on_message(self, peer: Address, message: ToWorker | Disconnected) -> None:
        self.core.on_message(peer, message)
        if isinstance(message, Disconnected):
            self._forget(peer)
        elif isinstance(message, PeerLost):
            self._forget(message.peer)

    def _forget(self, peer: Address) -> None:
        """Close every rank's connection to a lost peer, which lets its GPU pools be freed."""
        self._flush()  # or a write that is still in the outbox would connect again
        self._transports.forget(peer)

    def _post_event(self, rank: int, event: RankEvent) -> None:
        is_urgent = isinstance(event, TransportEvent | HostCopyEnded)
        urgency = Urgency.URGENT if is_urgent else Urgency.ORDINARY
        self._inbox.put(partial(self._on_rank_event, rank, event), urgency)

    def _post_disk_event(self, event: DiskEvent | DiskFailed) -> None:
        self._inbox.put(partial(self._on_disk_event, event), Urgency.URGENT)

    def _on_disk_event(self, event: DiskEvent | DiskFailed) -> None:
        if isinstance(event, DiskFailed):
            raise EngineFailed("the disk tier failed") from event.error
        self.core.on_disk(event)

    def _on_rank_event(self, rank: int, event: RankEvent) -> None:
        match event:
            case "lost":
                raise EngineFailed(f"rank {rank} was lost")
            case "drain":
                self.core.drain()
            case HostCopyEnded(error=Exception() as error):
                raise EngineFailed("a copy to or from host memory failed") from error
            case HostCopyEnded():
                self._host_copies[rank] += 1
                if self._host_copies[rank] == min(self._host_copies):  # it was the last
                    self.core.on_host_copied(event.seconds)
            case _:
                self._transports.on_event(rank, event)

    def _flush(self) -> None:
        if self._disk:
            for job in self.core.disk_tier.take_jobs():
                self._disk.start(job)
        for copy in self.core.host_tier.take_copies():
            self._host_memory.start(copy)
            for follower in self._followers:
                follower.copy(copy)
        outbox = self.core.take_outbox()
        self.status = self.core.status()  # before sending, so it is never older than a response
        if outbox.fatal:
            raise EngineFailed(outbox.fatal)
        if outbox.replace_agent:
            self._transports.replace_agent()
        for write in outbox.writes:
            self._transports.write(write)
        for to, message in outbox.messages:
            self._mailbox.send(to, message)
