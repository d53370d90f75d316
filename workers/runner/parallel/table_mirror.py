"""A follower's copy of the leader's block tables, so that a step sends only what has changed."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workers.core.arrays import grown
from workers.core.cache.table_storage import TableChanges
from workers.core.scheduler.batch import Batch, PageTable


class SentBatch(NamedTuple):
    """A batch on its way to the followers."""

    batch: Batch
    changes: TableChanges | None  # with these, its page tables have only their offsets


def for_followers(batch: Batch) -> SentBatch:
    """Every follower must receive each result, in order."""
    if batch.storage is None:
        return SentBatch(batch.compact(), None)
    no_ids = np.zeros(0, np.int32)
    pages = {pool: PageTable(no_ids, table.offsets) for pool, table in batch.pages.items()}
    return SentBatch(replace(batch, pages=pages, storage=None), batch.storage.take_changes())


class TableMirror:
    """Holds all that has been written to the `block_ids` of the leader's one `TableStorage`."""

    def __init__(self, pools: int) -> None:
        self._block_ids = np.zeros((pools, 0), np.int32)

    def receive(self, sent: SentBatch) -> Batch:
        """The leader's batch, which is valid until the next call."""
        batch, changes = sent
        if changes is not None:
            if changes.size > self._block_ids.shape[1]:
                self._block_ids = grown(self._block_ids, changes.size)
            self._block_ids[:, changes.positions] = changes.block_ids
            for block_ids, (pool, table) in zip(self._block_ids, batch.pages.items(), strict=True):
                batch.pages[pool] = PageTable(block_ids, table.offsets)
        return batch
