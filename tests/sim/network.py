"""Processes that can freeze and die, and the messages between them."""

import msgspec

from kvtransfer.messages import Address
from workers.protocol.links import Envelope, Links
from workers.protocol.mailbox import TICK_S


class Node:
    """One process, with the real `Links` and the real encoding."""

    def __init__(self, world, name, host, accepts):
        self.world = world
        self.host = host
        self.address = Address(name, "", b"")
        self.alive = True
        self.frozen = False
        self.links = Links(self.address, self._transmit, self.on_message)
        self.decode = msgspec.msgpack.Decoder(Envelope[accepts]).decode
        self._deferred = []
        self._last_arrival = {}
        world.nodes[self.address] = self
        self.later(world.rng.random() * TICK_S, self._tick)

    def later(self, delay, action, *arguments):
        """Run in this process: not while it is frozen, and never once it is dead."""
        self.world.clock.after(delay, self._run, action, arguments)

    def thaw(self):
        self.frozen = False
        deferred, self._deferred = self._deferred, []
        for action, arguments in deferred:
            self._run(action, arguments)

    def send_all(self, outbox):
        for to, message in outbox.messages:
            self.links.send(to, message, self.world.clock.now)

    def _run(self, action, arguments):
        if self.alive and self.frozen:
            self._deferred.append((action, arguments))
        elif self.alive:
            action(*arguments)

    def _tick(self):
        self.links.tick(self.world.clock.now)
        self.on_tick()
        self.later(TICK_S, self._tick)

    def _transmit(self, to, envelope):
        world, peer = self.world, self.world.nodes[to]
        if not world.reaches(self, peer) or world.chance("lost message"):
            return
        delay = world.rng.random() * (8 if world.chance("late message") else 0.02)
        if not world.chance("reordered message"):
            delay = max(delay, self._last_arrival.get(to, 0) - world.clock.now + 1e-9)
            self._last_arrival[to] = world.clock.now + delay
        peer.later(delay, peer._receive, msgspec.msgpack.encode(envelope))

    def _receive(self, data):
        self.links.receive(self.decode(data), self.world.clock.now)
