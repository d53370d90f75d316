"""The loop around a real `WorkerCore`, with the timing model in place of a device and NIXL."""

import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import ceil

from msgspec.structs import replace

from cluster.cli.simulate.clock import Clock
from cluster.cli.simulate.disk import DiskModel
from cluster.cli.simulate.multi_step import MultiStepScheduler, most_repeats, result_after
from cluster.cli.simulate.scenario import Scenario
from kvtransfer.messages import Address, Message, Process
from kvtransfer.transport import AgentReplaced, Write, WriteEnded
from workers.core.cache.disk_tier import DiskJob, DiskJobEnded
from workers.core.cache.eviction import LruEviction
from workers.core.cache.host_tier import HostCopy
from workers.core.events import Urgency, urgency_of
from workers.core.scheduler.step import Step
from workers.core.worker import Environment, WorkerCore
from workers.protocol.messages import Generate, ModelLimits, Report, Role, ToWorker, WorkerInfo

Send = Callable[[Address, Address, Message], None]  # from, to, and the message


@dataclass(slots=True)
class _Launch:
    """The step on the simulated device, which may stand for several equal decode steps."""

    step: Step
    began_s: float
    step_s: float
    repeats: int


class SimulatedEngine:
    """Drives a worker's core as `Engine` does: only urgent events are read during a step."""

    def __init__(self, name: str, role: Role, scenario: Scenario, clock: Clock, send: Send) -> None:
        self.address = Address(name, "", b"")
        self.info = WorkerInfo(
            self.address,
            role,
            node="",
            pid=0,
            device="",
            dtype="",
            kernels="",
            transport="",
            capacity=scenario.capacity,
            limits=ModelLimits(0, sys.maxsize, frozenset()),
            token_bytes=scenario.layout.token_bytes(),
        )
        environment = Environment(
            agent_metadata=b"",
            process=Process(name, 0),
            is_alive_on_this_host=lambda _: False,
            clock=lambda: clock.now_s,
            new_eviction=None if scenario.policy == "default" else LruEviction,
        )
        self.core = WorkerCore(name, scenario.layout, scenario.capacity, environment)
        self.core.scheduler.drafts = MultiStepScheduler()
        self._clock, self._send = clock, send
        self._timing, self._block_size = scenario.timing, scenario.block_size
        self._events: deque[Callable[[], None]] = deque()
        self._launch: _Launch | None = None
        self._is_wake_due = False
        # Writes to peers, host copies and the disk each have a queue. A receiver has none.
        self._link_free_s = self._host_free_s = self._disk_free_s = 0.0
        self._disk = DiskModel(scenario.disk_blocks)

    def deliver(self, peer: Address, message: ToWorker) -> None:
        is_urgent = urgency_of(message) is Urgency.URGENT
        (self._post_urgent if is_urgent else self._post)(
            partial(self.core.on_message, peer, message)
        )

    def on_idle_tick(self) -> None:
        """Run the loop if no step's end will, to publish the latency model."""
        if not self._launch:
            self._plan_wake()

    def _post(self, event: Callable[[], None]) -> None:
        self._events.append(event)
        self._plan_wake()

    def _post_urgent(self, event: Callable[[], None]) -> None:
        if not self._launch:
            self._post(event)
            return
        event()
        self._flush()
        if self.core.scheduler.waiting:  # a refused offer puts its request back
            self._plan_wake()

    def _plan_wake(self) -> None:
        if not self._is_wake_due and (wake_s := self._next_wake_s()) is not None:
            self._is_wake_due = True
            self._clock.at(wake_s, self._wake)

    def _next_wake_s(self) -> float | None:
        """When new events can be read, or None if that is when the launch ends in any case."""
        now_s, launch = self._clock.now_s, self._launch
        if not launch:
            return now_s
        steps = max(1, ceil((now_s - launch.began_s) / launch.step_s))
        if steps >= launch.repeats:
            return None
        return max(now_s, launch.began_s + steps * launch.step_s)

    def _wake(self) -> None:
        self._is_wake_due = False
        scheduler, launch = self.core.scheduler, self._launch
        running = len(scheduler.running)
        self._read_events()
        if not launch:
            self._launch_step()
        elif scheduler.waiting or len(scheduler.running) != running:
            # The next batch may differ, so keep only the steps that have ended by now.
            launch.repeats = round((self._clock.now_s - launch.began_s) / launch.step_s)
            self._end_step(launch)
        else:
            self._flush()

    def _read_events(self) -> None:
        while self._events:
            self._events.popleft()()

    def _launch_step(self) -> None:
        core, now_s = self.core, self._clock.now_s
        core.on_tick(now_s)
        has_work = core.scheduler.running or core.scheduler.waiting
        if has_work and (step := core.scheduler.schedule()):
            self._launch = launch = _Launch(step, now_s, self._step_s(step), most_repeats(step))
            self._clock.at(now_s + launch.repeats * launch.step_s, partial(self._end_step, launch))
        self._flush()

    def _end_step(self, launch: _Launch) -> None:
        if launch is not self._launch:
            return  # it was cut short
        core, self._launch = self.core, None
        core.on_step(result_after(launch.step, launch.repeats), launch.step_s, launch.repeats)
        self._read_events()
        self._launch_step()

    def _step_s(self, step: Step) -> float:
        assert step.batch
        starts = step.batch.starts.tolist()
        if step.drafts:
            return self._timing.step_s([], len(starts), sum(starts) + len(starts))
        chunks = list(zip(starts, step.batch.ends.tolist(), strict=True))
        prompts = [(start, end) for start, end in chunks if end - start > 1]
        contexts = [end for start, end in chunks if end - start == 1]
        return self._timing.step_s(prompts, len(contexts), sum(contexts))

    def _flush(self) -> None:
        for job in self.core.disk_tier.take_jobs():
            self._start_disk_job(job)
        for copy in self.core.host_tier.take_copies():
            self._start_host_copy(copy)
        outbox = self.core.take_outbox()
        if outbox.replace_agent:  # after a write so slow that the core takes it to hang
            self._post(partial(self.core.on_transport, AgentReplaced(b"")))
        for write in outbox.writes:
            self._start_write(write)
        for to, message in outbox.messages:
            if isinstance(message, Report):
                step_s = self._reported_step_s(message.load.last_step_s)
                message.load = replace(message.load, last_step_s=step_s)
            self._send(self.address, to, message)

    def _reported_step_s(self, last_step_s: float) -> float:
        """Repeated steps send no reports of their own, so the one before them gives their time."""
        launch = self._launch
        return launch.step_s if launch and launch.repeats > 1 else last_step_s

    def _start_write(self, write: Write) -> None:
        tokens = self._block_size * sum(map(len, write.sources.values()))
        seconds = self._timing.write_s(tokens)
        self._link_free_s = max(self._link_free_s, self._clock.now_s) + seconds
        ended = WriteEnded(write.id, tokens * self._timing.token_bytes, seconds=seconds)
        event = partial(self.core.on_transport, ended)
        self._clock.at(self._link_free_s, partial(self._post_urgent, event))

    def _start_host_copy(self, copy: HostCopy) -> None:
        seconds = self._timing.host_copy_s(self._block_size * len(copy.blocks))
        self._host_free_s = max(self._host_free_s, self._clock.now_s) + seconds
        event = partial(self.core.on_host_copied, seconds)
        self._clock.at(self._host_free_s, partial(self._post_urgent, event))

    def _start_disk_job(self, job: DiskJob) -> None:
        seconds = self._timing.disk_s(self._block_size * len(job.blocks))
        self._disk_free_s = max(self._disk_free_s, self._clock.now_s) + seconds

        def end() -> None:
            if job.is_write:
                self.core.on_disk(self._disk.write(job.blocks))
            self.core.on_disk(DiskJobEnded(job, seconds))

        self._clock.at(self._disk_free_s, partial(self._post_urgent, end))


class PrefillOnlyEngine(SimulatedEngine):
    """The engine of `--workers`, which gives its core one request at a time, in order.

    A whole prompt is then one step. Peers are answered during it, as they would be between chunks.
    """

    def __init__(self, name: str, role: Role, scenario: Scenario, clock: Clock, send: Send) -> None:
        super().__init__(name, role, scenario, clock, send)
        self._requests: deque[tuple[Address, Generate]] = deque()  # the core has the first

    def deliver(self, peer: Address, message: ToWorker) -> None:
        if isinstance(message, Generate):
            self._requests.append((peer, message))
            if len(self._requests) > 1:
                return
        super().deliver(peer, message)

    def _next_wake_s(self) -> float:
        return self._clock.now_s

    def _end_step(self, launch: _Launch) -> None:
        self._requests.popleft()
        if self._requests:
            super().deliver(*self._requests[0])
        super()._end_step(launch)

    def _reported_step_s(self, last_step_s: float) -> float:
        return 0.0  # the router reads it as the wait for an answer to a fetch
