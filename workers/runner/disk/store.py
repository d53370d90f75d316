"""Runs the disk tier's jobs, on threads that no step waits for."""

import errno
import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtransfer.layout import Layout, PoolId
from workers.core.cache.disk_tier import DiskBlock, DiskEvent, DiskJob, DiskJobEnded
from workers.runner.disk.catalog import Catalog, Place
from workers.runner.disk.segments import Folder, Kind

logger = logging.getLogger(__name__)

THREADS = 4  # for reading, and as many for writing; one cannot keep up with an NVMe drive
REFRESH_S = 1.0  # how soon it sees what other workers have written
FIRST_REFRESH_S = 30.0  # how long a start waits for the list of what is there
WARN_EVERY_S = 60.0


class DiskFailed(NamedTuple):
    """The event that a thread has ended with an error that was not the disk's."""

    error: Exception


class DiskStore:
    """Reads and writes have their own threads, so that no read waits behind a write."""

    def __init__(
        self,
        folder: Folder,
        layout: Layout,
        staging: Mapping[PoolId, NDArray[np.uint8]],
        report: Callable[[DiskEvent | DiskFailed], None],
    ) -> None:
        self._folder, self._staging, self._report = folder, staging, report
        self._kinds = {pool: Kind.of(layout, pool) for pool in staging}
        self._catalog = Catalog(folder, self._kinds, lambda changes: self._report(changes))
        self._next_places: dict[PoolId, Place] = {}  # in the segments that it is filling
        self._reads, self._writes = (queue.Queue[DiskJob | None]() for _ in range(2))
        self._has_listed = threading.Event()
        self._warned_s = -WARN_EVERY_S
        self._threads = [
            threading.Thread(target=self._run, args=[work], name="disk", daemon=True)
            for work in (self._run_reads, self._run_writes)
        ]
        for thread in self._threads:
            thread.start()
        self._has_listed.wait(FIRST_REFRESH_S)  # or the first requests would miss

    def start(self, job: DiskJob) -> None:
        (self._writes if job.is_write else self._reads).put(job)

    def close(self) -> None:
        for jobs, thread in zip((self._reads, self._writes), self._threads, strict=True):
            jobs.put(None)
            thread.join()

    def _run(self, work: Callable[[ThreadPoolExecutor], None]) -> None:
        try:
            with ThreadPoolExecutor(THREADS, "disk") as threads:
                work(threads)
        except Exception as error:
            self._report(DiskFailed(error))
            self._has_listed.set()

    def _run_reads(self, threads: ThreadPoolExecutor) -> None:
        while job := self._reads.get():
            start_s = time.monotonic()
            outcomes = zip(job.blocks, threads.map(self._read, job.blocks), strict=True)
            missing = frozenset(block for block, is_whole in outcomes if not is_whole)
            self._report(DiskJobEnded(job, time.monotonic() - start_s, missing))

    def _run_writes(self, threads: ThreadPoolExecutor) -> None:
        self._attempt(self._folder.trim)
        while True:
            self._attempt(self._catalog.refresh)
            self._has_listed.set()
            try:
                job = self._writes.get(timeout=REFRESH_S)
            except queue.Empty:
                continue
            if job is None:
                return
            start_s = time.monotonic()
            self._attempt(partial(self._write, job.blocks, threads))
            self._report(DiskJobEnded(job, time.monotonic() - start_s))

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            work()
        except OSError as error:
            self._next_places.clear()  # a slot may be half written
            self._warn(error)

    def _warn(self, error: OSError) -> None:
        if time.monotonic() - self._warned_s >= WARN_EVERY_S:
            self._warned_s = time.monotonic()
            logger.warning("The disk tier in %s is losing blocks: %s", self._folder.path, error)

    def _read(self, block: DiskBlock) -> bool:
        if not (place := self._catalog.find(block.pool, block.hash)):
            return False
        kind, buffer = self._kinds[block.pool], self._staging[block.pool][block.buffer].data
        try:
            if self._folder.read_block(place.segment, kind, place.slot, block.hash, buffer):
                return True
        except FileNotFoundError:
            pass  # it was the oldest, and has just made room
        except OSError as error:
            self._warn(error)
        self._catalog.drop(block.pool, block.hash, place)
        return False

    def _write(self, blocks: list[DiskBlock], threads: ThreadPoolExecutor) -> None:
        self._catalog.refresh()  # another worker may just have written some of them
        for pool in self._kinds:
            unwritten = [own for own in blocks if own.pool == pool and not self._is_recent(own)]
            while unwritten:
                place = self._place_for(pool)
                room = place.segment.slots - place.slot
                self._fill(place, unwritten[:room], threads)
                del unwritten[:room]
        self._catalog.refresh()

    def _is_recent(self, block: DiskBlock) -> bool:
        place = self._catalog.find(block.pool, block.hash)
        return place is not None and self._catalog.is_recent(place.segment)

    def _place_for(self, pool: PoolId) -> Place:
        place = self._next_places.get(pool)
        if place and place.slot < place.segment.slots and self._catalog.is_recent(place.segment):
            return place
        try:
            return Place(self._folder.create(self._kinds[pool]), 0)
        except OSError as error:
            # The disk is full before the tier is. Make do with the room that the tier has.
            oldest = next(iter(self._folder.segments()), None)
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or oldest is None:
                raise
            self._warn(error)
            self._folder.delete(oldest)
            return Place(self._folder.create(self._kinds[pool]), 0)

    def _fill(self, first: Place, blocks: list[DiskBlock], threads: ThreadPoolExecutor) -> None:
        pool, segment = blocks[0].pool, first.segment

        def write(slot: int, block: DiskBlock) -> bytes:
            buffer = self._staging[pool][block.buffer].data
            return self._folder.write_block(segment, self._kinds[pool], slot, block.hash, buffer)

        writes = [threads.submit(write, *pair) for pair in enumerate(blocks, first.slot)]
        wait(writes)  # all of them, even after a failure, since their buffers are then reused
        self._folder.publish(segment, first.slot, [one.result() for one in writes])
        self._next_places[pool] = Place(segment, first.slot + len(blocks))
