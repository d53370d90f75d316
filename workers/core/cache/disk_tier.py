"""A third cache, on disk. Every block is written there soon after the device has cached it.

The disk never touches the device's memory. Blocks pass through staging buffers in host memory, in
batches, so a slow disk holds nothing that a step needs, and a read can be given up at any time.
It needs no host tier, and keeps every pool of the target's: windows, latents and states too.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from kvtransfer.layout import PoolId
from workers.core.cache.host_tier import BlockCopy, HostCopy, HostTier
from workers.core.cache.pool import BlockPool
from workers.protocol.capacity import Capacity

READ_BATCHES = WRITE_BATCHES = 2  # under way at once: one at the disk, and one at the device
STAGED_BATCHES = READ_BATCHES + WRITE_BATCHES
WRITE_EVERY_S = 0.5  # or as soon as there is a full batch
# By then a sender on this node has written its blocks, and the receiver need not.
RECEIVED_DELAY_S = 2.0
READ_TIMEOUT_S = 5.0


class OnDisk(Enum):
    """What the disk has of a block. It drops the oldest writes first."""

    RECENT = auto()
    OLD = auto()  # it is written again at its next use, which makes the order that of LRU
    GONE = auto()


class DiskChanges(NamedTuple):
    """The event that blocks came, aged or went, by this worker's writes or by another's."""

    blocks: dict[PoolId, dict[bytes, OnDisk]]


class DiskBlock(NamedTuple):
    """A block's hash, and its place in its pool's staging buffers."""

    pool: PoolId
    hash: bytes
    buffer: int


class DiskJob(NamedTuple):
    """Blocks to write from the staging buffers, or to read into them."""

    batch: int
    is_write: bool
    blocks: list[DiskBlock]


class DiskJobEnded(NamedTuple):
    """The event that a job has ended. A read names the blocks that were not there whole."""

    job: DiskJob
    seconds: float
    missing: frozenset[DiskBlock] = frozenset()


DiskEvent = DiskChanges | DiskJobEnded


class Wanted(NamedTuple):
    """A block to read, and the held block of the device that is to get it."""

    pool: PoolId
    hash: bytes
    block: int


@dataclass(eq=False)
class _Load:
    """The blocks that one restore takes from the disk."""

    unread: deque[Wanted]
    is_wanted: Callable[[], bool]
    then: Callable[[list[Wanted]], None]
    loaded: list[Wanted] = field(default_factory=list)
    reads: int = 0
    copies: int = 0
    is_given_up: bool = False


@dataclass
class _Read:
    """A batch that is at the disk."""

    load: _Load
    blocks: list[Wanted]
    deadline_s: float | None = None  # the next tick sets it


class DiskTier:
    """Decides the disk's jobs. The engine runs them, and reports to `on_event`."""

    def __init__(
        self, device: Mapping[PoolId, BlockPool], host: HostTier, capacity: Capacity
    ) -> None:
        self._sizes = capacity.disk_batch_blocks
        self._device = {id: device[id] for id in self._sizes}
        self._host = host
        # For each stored hash, whether it is recent.
        self.stored: dict[PoolId, dict[bytes, bool]] = {id: {} for id in self._sizes}
        self._changes: dict[PoolId, dict[bytes, bool]] = {}
        self._jobs: list[DiskJob] = []
        self._idle_reads = list(range(READ_BATCHES))
        self._idle_writes = list(range(READ_BATCHES, STAGED_BATCHES))
        self._loads: deque[_Load] = deque()
        self._reads: dict[int, _Read] = {}  # by batch
        self._received: deque[tuple[float, BlockPool, OrderedDict[int, None]]] = deque()
        self._now_s = self._next_write_s = 0.0
        self._is_write_due = self._is_flushing = False
        for pool in self._device.values():
            pool.recent = OrderedDict()

    @property
    def is_readable(self) -> bool:
        """False with no disk, and from when a read is overdue until it has ended."""
        reads = self._reads.values()
        return bool(self.stored) and not any(
            read.deadline_s is not None and self._now_s > read.deadline_s for read in reads
        )

    @property
    def has_unwritten(self) -> bool:
        is_queued = self._received or any(pool.recent for pool in self._device.values())
        return bool(is_queued) or len(self._idle_writes) < WRITE_BATCHES

    def flush(self) -> None:
        """From now on, write without delay."""
        self._is_flushing = True

    @contextmanager
    def receiving(self) -> Iterator[None]:
        """The blocks that are cached within this come from a peer, and are written later."""
        queued = [(pool, pool.recent) for pool in self._device.values()]
        for pool, _ in queued:
            pool.recent = OrderedDict()
        yield
        for pool, earlier in queued:
            if pool.recent:
                self._received.append((self._now_s + RECEIVED_DELAY_S, pool, pool.recent))
            pool.recent = earlier

    def load(
        self,
        blocks: list[Wanted],
        is_wanted: Callable[[], bool],
        then: Callable[[list[Wanted]], None],
    ) -> None:
        """`then` gets the blocks that were filled, once nothing more can write to any of them."""
        self._loads.append(_Load(deque(blocks), is_wanted, then))

    def on_event(self, event: DiskEvent) -> None:
        if isinstance(event, DiskChanges):
            self._apply(event)
        elif event.job.is_write:
            self._idle_writes.append(event.job.batch)
        else:
            self._on_read(event)

    def on_tick(self, now_s: float) -> None:
        self._now_s = now_s
        for read in self._reads.values():
            read.deadline_s = read.deadline_s or now_s + READ_TIMEOUT_S
        for load in list(self._loads):
            if not (self.is_readable and load.is_wanted()):
                load.is_given_up = True
                self._finish_if_done(load)
        while self._received and (self._received[0][0] <= now_s or self._is_flushing):
            _, pool, blocks = self._received.popleft()
            assert pool.recent is not None
            pool.recent.update(blocks)
        if now_s >= self._next_write_s or self._is_flushing:
            self._next_write_s, self._is_write_due = now_s + WRITE_EVERY_S, True

    def take_jobs(self) -> list[DiskJob]:
        """It may start copies too, so call it before the host tier's `take_copies`."""
        if not self.stored:
            return []
        self._start_reads()
        self._start_writes()
        jobs, self._jobs = self._jobs, []
        return jobs

    def take_changes(self) -> dict[PoolId, dict[bytes, bool]]:
        """Whether the disk now has each hash that came or went since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def _apply(self, event: DiskChanges) -> None:
        for pool, states in event.blocks.items():
            stored, changes = self.stored[pool], self._changes.setdefault(pool, {})
            for block_hash, state in states.items():
                if state is OnDisk.GONE:
                    stored.pop(block_hash, None)
                    changes[block_hash] = False
                else:
                    if block_hash not in stored:
                        changes[block_hash] = True
                    stored[block_hash] = state is OnDisk.RECENT

    def _buffers(self, batch: int) -> dict[PoolId, Iterator[int]]:
        return {
            pool: iter(range(batch * size, (batch + 1) * size))
            for pool, size in self._sizes.items()
        }

    def _start_reads(self) -> None:
        """Restores take turns, so that a long one does not hold up a short one."""
        while self._idle_reads:
            load = next((own for own in self._loads if own.unread and not own.is_given_up), None)
            if load is None:
                return
            self._loads.remove(load)
            self._loads.append(load)
            job, read = DiskJob(self._idle_reads.pop(), False, []), _Read(load, [])
            buffers = self._buffers(job.batch)
            while load.unread and (buffer := next(buffers[load.unread[0].pool], None)) is not None:
                read.blocks.append(wanted := load.unread.popleft())
                job.blocks.append(DiskBlock(wanted.pool, wanted.hash, buffer))
            load.reads += 1
            self._reads[job.batch] = read
            self._jobs.append(job)

    def _on_read(self, ended: DiskJobEnded) -> None:
        read = self._reads.pop(batch := ended.job.batch)
        load, pairs = read.load, zip(ended.job.blocks, read.blocks, strict=True)
        whole = [(staged, wanted) for staged, wanted in pairs if staged not in ended.missing]
        load.reads -= 1

        def on_copied() -> None:
            load.copies -= 1
            load.loaded += [wanted for _, wanted in whole]
            self._idle_reads.append(batch)
            self._finish_if_done(load)

        if ended.missing:  # what follows a gap is seldom of use
            load.unread.clear()
        if whole and not load.is_given_up:
            load.copies += 1
            copies = [BlockCopy(own.pool, staged.buffer, own.block) for staged, own in whole]
            self._host.start(HostCopy(False, copies, is_staged=True), on_copied)
        else:
            self._idle_reads.append(batch)
            self._finish_if_done(load)

    def _finish_if_done(self, load: _Load) -> None:
        is_read = load.is_given_up or not (load.unread or load.reads)
        if is_read and not load.copies and load in self._loads:
            self._loads.remove(load)
            load.then(load.loaded)

    def _start_writes(self) -> None:
        pools = self._device.items()
        while self._idle_writes:
            has_batch = any(len(pool.recent or ()) >= self._sizes[id] for id, pool in pools)
            if not (has_batch or self._is_write_due):
                return
            buffers = self._buffers(self._idle_writes[-1])
            # With how often each block has been evicted, to tell whether the copy can be trusted.
            staged = {
                BlockCopy(id, block, buffer): (pool.hash_of[block], pool.evictions[block])
                for id, pool in pools
                for buffer, block in zip(buffers[id], self._unwritten(pool), strict=False)
            }
            if not staged:
                self._is_write_due = False
                return
            then = partial(self._on_staged, self._idle_writes.pop(), staged)
            self._host.start(HostCopy(True, list(staged), is_staged=True), then)

    def _unwritten(self, pool: BlockPool) -> Iterator[int]:
        stored = self.stored[pool.id]
        while pool.recent:
            block, _ = pool.recent.popitem(last=False)
            if block in pool.hash_of and not stored.get(pool.hash_of[block]):
                yield block

    def _on_staged(self, batch: int, staged: dict[BlockCopy, tuple[bytes, int]]) -> None:
        """Nothing held the blocks during the copy, so drop those that were evicted meanwhile."""
        blocks = [
            DiskBlock(copy.pool, block_hash, copy.destination)
            for copy, (block_hash, evictions) in staged.items()
            if self._device[copy.pool].evictions[copy.source] == evictions
        ]
        self._jobs.append(DiskJob(batch, True, blocks))
