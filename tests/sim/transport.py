"""Writes, as NIXL has been seen to make them.

On one host the sender copies the bytes itself, so only its death stops them. Between hosts they may
land after the sender has failed or died, and only a new agent at the receiver stops them.
"""

from kvtransfer.transport import AgentReplaced, WriteEnded
from workers.core.events import Urgency


class Transport:
    """One rank's. A block's slots stand for its bytes."""

    def __init__(self, worker, rank):
        self._rank = rank
        self.agent = 0
        self._worker = worker
        self._world = worker.world
        self._writes = {}

    @property
    def agent_metadata(self):
        return b"%d" % self.agent

    def replace_agent(self):
        self._worker.later(self._world.rng.random(), self._replace_agent)

    def write(self, write):
        blocks = [
            (pool, source, destination)
            for pool, sources in write.sources.items()
            for source, destination in zip(sources, write.destinations[pool], strict=True)
        ]
        self._writes[write.id] = write
        self._worker.later(self._delay(), self._copy_next, write, blocks)

    def _delay(self):
        longest = 80 if self._world.chance("late write") else 0.02
        return self._world.rng.random() * longest

    def _replace_agent(self):
        self.agent += 1
        for write in list(self._writes.values()):
            self._end(write, "the agent was replaced")
        self._report(AgentReplaced(self.agent_metadata))

    def _copy_next(self, write, blocks):
        if write.id not in self._writes:
            return None
        world, receiver = self._world, self._world.nodes[write.receiver]
        if not blocks:
            return self._end(write, None)
        if not receiver.alive or world.chance("failed write"):
            return self._end(write, "it failed")
        pool, source, destination = blocks.pop()
        own = slice(*write.slices[pool])
        landing = write, pool, destination, self._worker.memory.pools[pool][source][own]
        if receiver.host == self._worker.host:
            receiver.land(*landing)
            return self._worker.later(self._delay(), self._copy_next, write, blocks)
        gives_up = not world.reaches(self._worker, receiver) or world.chance("failed write")
        if gives_up:
            self._worker.later(self._delay(), self._end, write, "it timed out")
        delay = world.rng.random() * 20 if gives_up else self._delay()
        return world.clock.after(
            delay, self._arrive, receiver, landing, None if gives_up else blocks
        )

    def _arrive(self, receiver, landing, rest):
        write = landing[0]
        if receiver.ranks[write.rank].agent_metadata != write.agent_metadata:
            return self._worker.later(0.01, self._end, write, "the connection was closed")
        receiver.land(*landing)
        return rest is None or self._worker.later(0.001, self._copy_next, write, rest)

    def _end(self, write, error):
        if self._writes.pop(write.id, None):
            ended = WriteEnded(write.id, 0 if error else 1, error, bool(error), seconds=1e-9)
            self._report(ended)

    def _report(self, event):
        self._worker.post(
            self._worker.transport.on_event, self._rank, event, urgency=Urgency.URGENT
        )
