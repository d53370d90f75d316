"""The shell of a worker: it drives the real core as the engine does, and checks what it decides."""

from collections import Counter, deque
from functools import partial

from kvtransfer.cache_specs import LatentAttentionSpec
from kvtransfer.layout import Slice
from kvtransfer.messages import Done, FetchPrefix, Grant, Process
from kvtransfer.slicing import SlicedTransport
from tests.sim.device import Device, Launch
from tests.sim.disk import DiskStore
from tests.sim.guides import Guide
from tests.sim.host_memory import HostMemory
from tests.sim.model import POISON, SLOW_POISON, Memory
from tests.sim.network import Node
from tests.sim.transport import Transport
from tests.support.views import worker_info
from workers.core.events import EventQueue, Urgency, urgency_of
from workers.core.worker import Environment, WorkerCore
from workers.protocol.capacity import TARGET
from workers.protocol.messages import FillCache, SetRole, ToWorker


class Worker(Node):
    def __init__(self, world, name, role, host, capacity):
        super().__init__(world, name, host, ToWorker)
        self.info = worker_info(name, role, capacity)
        self.memory = Memory(capacity, world.roots)
        tp_size = world.rng.choice([1, 1, 2, 4])
        self.ranks = [Transport(self, rank) for rank in range(tp_size)]
        slices = [_slices(world.layout, rank, tp_size) for rank in range(tp_size)]
        self.transport = SlicedTransport(self.ranks, slices, lambda e: self.core.on_transport(e))
        self.process = Process(host, len(world.nodes))
        here = Environment(
            self.transport.agent_metadata,
            self.process,
            self._is_alive_on_this_host,
            lambda: world.clock.now,
            self._new_guides,
        )
        self.core = WorkerCore(name, world.layout, capacity, here)
        self.pools = self.core.scheduler.pools
        self._depth = world.rng.choice([1, 2])
        self._inbox = EventQueue()
        self._in_flight = deque()
        self._busy = False
        self._device = Device(world, self.memory, capacity.speculation)
        self.owners = Counter()  # how often each block has been handed out
        self.guides = set()  # that are open
        self._granted = {}
        self._landed = set()
        self._slow_poison_draws = 0
        self._loaded_adapters = capacity.adapters[: capacity.adapter_slots]
        self._host_memory = HostMemory(self, capacity)
        if capacity.disk_batch_blocks:
            self._disk = DiskStore(self, world.disks[host], self._host_memory.staging)
        for pool in self.pools.values():
            self._watch(pool)

    def _new_guides(self, request, sequences):
        return [Guide(self, request.grammar, sequence) for sequence in sequences]

    def post(self, handler, *arguments, urgency=Urgency.ORDINARY):
        self._inbox.put(partial(handler, *arguments), urgency)
        while self._in_flight and self._inbox.has_urgent and self.alive:
            self.world.seen["event during a step"] += 1
            self._inbox.pop()()
            self._flush()
        self.on_tick()

    def on_message(self, peer, message):
        if isinstance(message, SetRole):
            self.world.seen["role order"] += 1
        if isinstance(message, FillCache) and message.purpose == "warming":
            is_leaving = self.world.nodes[message.holder].core._drain.has_begun
            self.world.seen["prefix evacuated" if is_leaving else "new worker warmed"] += 1
        self.post(self.core.on_message, peer, message, urgency=urgency_of(message))

    def on_tick(self):
        if not self._busy:
            self._busy = True
            self.later(0, self._loop)

    def land(self, write, pool, block, slots):
        if self.alive:
            is_reserved = self._granted[write.id.transfer][pool, block] == self.owners[pool, block]
            assert is_reserved and self.pools[pool].in_use(block), (
                "a write reached a released block"
            )
            part = write.id.transfer, write.rank, pool, block, write.slices[pool]
            assert part not in self._landed, "a rank was sent the same bytes twice"
            self._landed.add(part)
            self.memory.pools[pool][block][slice(*write.slices[pool])] = slots
            self.world.seen["write to a follower"] += write.rank > 0

    def remembers_work(self):
        core = self.core
        tables = [
            core._groups,
            core._owners,
            core._grammars,
            self.guides,
            core._isolation._isolated,
            core._inbound.pending,
            core._prefetcher._first_missing,
            core._prefetcher._awaited,
            core._suspensions,
            core.disk_tier._loads,
            core.disk_tier.has_unwritten,
        ]
        tables += [core._receiver._wanted, core._receiver._quarantined, core._sender._transfers]
        tables += [
            core.scheduler.slots,
            core.scheduler.adapters.in_use,
            *(c.storage.tables for c in core.scheduler.caches.values()),
        ]
        return any(
            [*tables, core._outbound.prefills, core.scheduler.waiting, core.scheduler.running]
        )

    def _is_alive_on_this_host(self, process):
        others = self.world.workers
        return process.host == self.host and any(w.process == process for w in others)

    def _watch(self, pool):
        allocate = pool.allocate

        def counting_allocate():
            block = allocate()
            self.owners[pool.id, block] += 1
            return block

        pool.allocate = counting_allocate
        self.memory.watch(pool)

    def _loop(self):
        world = self.world
        while self._inbox:
            self._inbox.pop()()
        self.core.on_tick(world.clock.now)
        step = self.core.scheduler.schedule()
        if not self.core.can_skip_report:
            self._flush()
        if not self.alive:
            return None
        if self.core.drained:
            return world.kill(self, "drained")
        if step:
            self._check_budgets(launch := Launch(step, world.state_pool))
            if step.batch and step.batch.adapters:
                self._check_adapters(step.batch.adapters.loaded, launch.chunks[TARGET])
            if world.state_pool:
                self._check_state_writes(launch.chunks[TARGET])
            world.seen["step that only decodes"] += self.core.scheduler.only_decodes
            self._in_flight.append((launch, {b: self.owners[b] for b in launch.blocks()}))
        if not self._in_flight:
            self._busy = False
        elif not step or len(self._in_flight) == self._depth:
            longest = 12 if world.chance("slow step") else 0.2
            seconds = world.rng.random() * longest
            if step and step.search:  # or no search would ever pay
                seconds /= 8
            self.later(seconds, self._finish_step, seconds)
        else:
            self.later(0.001, self._loop)
        return None

    def _finish_step(self, seconds):
        launch, owners = self._in_flight.popleft()
        launch.shift(self._device.accepted)
        for pool, block in launch.blocks():
            is_held = self.owners[pool, block] == owners[pool, block] and self.pools[pool].in_use(
                block
            )
            assert is_held, "a block was released under a step in flight"
        samples = {row.slot: row for row in launch.samples}.values()
        self._slow_poison_draws += sum(row.request.params.seed == SLOW_POISON for row in samples)
        if self._slow_poison_draws > 1 or any(POISON in c.tokens for c in launch.chunks[TARGET]):
            return self.world.kill(self, "poisoned")
        self.core.on_step(self._device.run(launch), seconds)
        self._flush()
        return self.alive and self._loop()

    def _check_budgets(self, launch):
        capacity = self.info.capacity
        for model, chunks in launch.chunks.items():
            assert all(chunk.end > chunk.start for chunk in chunks), "a chunk is empty"
            tokens = sum(chunk.end - chunk.start for chunk in chunks)
            assert tokens <= capacity.batch_tokens.get(model, 0), "a step is over its budget"
            assert len(chunks) <= capacity.sequences

    def _check_adapters(self, loaded, chunks):
        capacity, seen = self.info.capacity, self.world.seen
        assert len(set(loaded)) == capacity.adapter_slots and set(loaded) <= set(capacity.adapters)
        seen["adapter swapped"] += loaded != self._loaded_adapters
        seen["step with several adapters"] += len({chunk.adapter for chunk in chunks}) > 1
        self._loaded_adapters = loaded

    def _check_state_writes(self, chunks):
        pool, seen = self.pools[self.world.state_pool], self.world.seen
        users = Counter(b for c in chunks for b in {c.states.source, *c.states.writes.values()})
        for chunk in chunks:
            source, writes = chunk.states.source, chunk.states.writes
            for block in writes.values():
                is_private = (
                    users[block] == 1 and block not in pool.hash_of and block not in pool._pins
                )
                assert is_private, "a step writes a state that others read"
            seen["state advanced in place"] += source in writes.values()
            seen["state from the cache"] += source in pool.hash_of
            seen["state inside a chunk"] += len(writes) > 1

    def _flush(self):
        for job in self.core.disk_tier.take_jobs():
            self._disk.start(job)
        for copy in self.core.host_tier.take_copies():
            self._host_memory.start(copy)
        outbox = self.core.take_outbox()
        open_choices = sum(len(answer.open_choices) for answer in self.core._groups.values())
        assert self.core._reporter.load.sequences == open_choices
        if outbox.fatal:
            return self.world.kill(self, "unfenced")
        if outbox.replace_agent:
            self.world.seen["agent replaced"] += 1
            self.transport.replace_agent()
        for write in outbox.writes:
            self.world.seen.update({f"{pool.model} write" for pool in write.sources})
            self.world.seen.update(
                f"write of {pool.spec.name.split()[0]}" for pool in write.sources
            )
            self.transport.write(write)
        for _, message in outbox.messages:
            if isinstance(message, FetchPrefix):
                self.world.seen["prefix fetch"] += 1
            if isinstance(message, Done) and message.missing:
                self.world.seen["hand-off without the draft"] += 1
            if isinstance(message, Grant):
                blocks = [(p, b) for p, placed in message.blocks.items() for b in placed.values()]
                self._granted[message.transfer] = {block: self.owners[block] for block in blocks}
        return self.send_all(outbox)


def _slices(layout, rank, tp_size):
    """The target has two heads, each half of a block's slots, or a latent that every rank has.

    Only the leader has the draft.
    """
    whole, half = Slice(0, layout.block_size), layout.block_size // 2
    halves = Slice(0, half), Slice(half, layout.block_size)
    own = whole if tp_size == 1 else halves[2 * rank // tp_size]
    return {
        pool: own
        if pool.model == TARGET and not isinstance(pool.spec, LatentAttentionSpec)
        else whole
        for pool in layout.pools
        if pool.model == TARGET or rank == 0
    }
