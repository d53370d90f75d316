"""Eviction policies: which cached, unused block a pool gives up next."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Protocol

from msgspec import Struct

from workers.core.cache.reuse import MAX_AGE_TICKS, TICKS_PER_TURNOVER, BlockUse, Kind, ReuseModel

GHOSTS = 4  # evicted hashes that are remembered, for each block of the pool
# An evicted block is still evidence at the ages for which LRU would have kept it.
GHOST_EVIDENCE_TICKS = TICKS_PER_TURNOVER
SHARED_BY = 3  # a prefix with this many continuations is no longer one conversation's


class EvictionPolicy(Protocol):
    """Orders one pool's blocks that are cached and unused."""

    def __len__(self) -> int: ...

    def add(self, block: int) -> None:
        """Make a cached block that nothing uses any more a candidate for eviction."""

    def remove(self, block: int) -> None:
        """Note that a block is in use again. It may be evicted, if nothing has overwritten it."""

    def evict(self) -> int:
        """Remove and return the block to give up."""

    def on_cached(self, block: int, block_hash: bytes, parent: int | None) -> None:
        """Note that a block has entered the prefix cache. `parent` is the block before it."""

    def on_seen(self, blocks: Iterable[int]) -> None:
        """Note that these blocks' tokens were in an earlier request, perhaps on another worker."""

    def on_used(self, blocks: Iterable[int], use: BlockUse) -> None:
        """Note how a sequence used these cached blocks, in its order, before it frees them."""


class LruEviction:
    """Evicts the least recently used block."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()  # least recent first

    def __len__(self) -> int:
        return len(self._blocks)

    def add(self, block: int) -> None:
        self._blocks[block] = None

    def remove(self, block: int) -> None:
        self._blocks.pop(block, None)

    def evict(self) -> int:
        return self._blocks.popitem(last=False)[0]

    def on_cached(self, block: int, block_hash: bytes, parent: int | None) -> None:
        pass

    def on_seen(self, blocks: Iterable[int]) -> None:
        pass

    def on_used(self, blocks: Iterable[int], use: BlockUse) -> None:
        pass


class _Cohort(Struct):
    """The blocks of one kind that were released in one tick."""

    kind: Kind
    tick: int
    blocks: OrderedDict[int, None]  # least recent first
    weight: float = 0.0  # of its blocks that have not been reused
    evicted: float = 0.0  # the part of that weight which has been evicted


class _Entry(Struct, gc=False):
    """What the policy knows of one cached block. After eviction it lives on as a ghost."""

    hash: bytes
    parent: bytes | None = None
    is_new: bool = True  # no earlier request had its tokens
    continuations: int = 0  # new blocks that have been cached directly after it
    kind: Kind = 0
    weight: float = 1.0  # a sequence's blocks come back together, so they are one observation
    tick: int = 0  # of its last release
    is_unused: bool = False


class LearnedEviction:
    """Evicts the block that is expected to earn the fewest hits for the room that it takes.

    A `ReuseModel` learns that from how each kind of block has been reused at each age.
    """

    def __init__(self, blocks: int, keeps_prefixes: bool) -> None:
        self._blocks, self._keeps_prefixes = blocks, keeps_prefixes
        self._entries: dict[int, _Entry] = {}
        self._ghosts: OrderedDict[bytes, _Entry] = OrderedDict()
        self._cohorts: dict[tuple[Kind, int], _Cohort] = {}  # oldest first
        self._victims: OrderedDict[int, None] | None = None  # the cohort of least value
        # A block whose turn comes before its children's is deferred until they have gone.
        self._children: dict[bytes, int] = {}
        self._deferred: dict[bytes, int] = {}
        self._overdue: OrderedDict[int, None] = OrderedDict()
        self._reuse = ReuseModel()
        self._size = self._cached_count = self._tick = 0
        self._tick_blocks = max(
            16, blocks // TICKS_PER_TURNOVER
        )  # a tiny pool must not refit for each block

    def __len__(self) -> int:
        return self._size

    def add(self, block: int) -> None:
        entry = self._entries[block]
        key = entry.kind, self._tick
        cohort = self._cohorts.get(key)
        if cohort is None:
            cohort = self._cohorts[key] = _Cohort(*key, OrderedDict())
        if not cohort.blocks:  # it was not among those compared
            self._victims = None
        cohort.blocks[block] = None
        cohort.weight += entry.weight
        entry.tick, entry.is_unused = self._tick, True
        self._size += 1
        if entry.parent:
            self._children[entry.parent] = self._children.get(entry.parent, 0) + 1

    def remove(self, block: int) -> None:
        entry = self._entries[block]
        self._on_reuse(entry)
        if entry.is_unused:
            if cohort := self._cohorts.get((entry.kind, entry.tick)):
                cohort.blocks.pop(block, None)
            self._overdue.pop(block, None)
            self._deferred.pop(entry.hash, None)
            self._unlist(entry)
        else:
            self._ghosts.pop(entry.hash, None)

    def evict(self) -> int:
        while True:
            if not (queue := self._overdue or self._victims):
                cohorts = (cohort for cohort in self._cohorts.values() if cohort.blocks)
                least = min(cohorts, key=lambda c: self._reuse.value(c.kind, self._tick - c.tick))
                queue = self._victims = least.blocks
            block, _ = queue.popitem(last=False)
            entry = self._entries[block]
            if entry.hash not in self._children:
                break
            self._deferred[entry.hash] = block
        self._unlist(entry)
        if cohort := self._cohorts.get((entry.kind, entry.tick)):
            cohort.evicted += entry.weight
        self._ghosts[entry.hash] = entry
        if len(self._ghosts) > GHOSTS * self._blocks:
            self._ghosts.popitem(last=False)
        return block

    def on_cached(self, block: int, block_hash: bytes, parent: int | None) -> None:
        if entry := self._ghosts.pop(block_hash, None):
            self._on_reuse(entry)
        entry = self._entries[block] = entry or _Entry(block_hash)
        if parent is not None:
            before = self._entries[parent]
            if entry.is_new:
                before.continuations += 1
            entry.parent = before.hash if self._keeps_prefixes else None
        self._cached_count += 1
        if self._cached_count % self._tick_blocks == 0:
            self._end_tick()

    def on_seen(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._entries[block].is_new = False

    def on_used(self, blocks: Iterable[int], use: BlockUse) -> None:
        entries = [self._entries[block] for block in blocks]
        forks = (i for i, entry in enumerate(entries, 1) if entry.continuations >= SHARED_BY)
        shared = max(forks, default=0)
        new = sum(entry.is_new for entry in entries[shared:])
        old = len(entries) - shared - new
        kind: Kind = use
        if use is BlockUse.EXTENDED:
            kind = min(3, (2 * old // (new + 1)).bit_length())  # the ratio's bucket; see `Kind`
        for i, entry in enumerate(entries):
            entry.kind = BlockUse.SHARED if i < shared else kind
            entry.weight, entry.is_new = 1 / len(entries), False

    def _on_reuse(self, entry: _Entry) -> None:
        if (age := self._tick - entry.tick) < (
            MAX_AGE_TICKS if entry.is_unused else GHOST_EVIDENCE_TICKS
        ):
            cohort = self._cohorts[entry.kind, entry.tick]
            cohort.weight -= entry.weight
            if not entry.is_unused:
                cohort.evicted -= entry.weight
            self._reuse.observe(entry.kind, age, entry.weight, reused=True)

    def _unlist(self, entry: _Entry) -> None:
        """Take a block out of the candidates, and queue its parent if that waited for it."""
        entry.is_unused = False
        self._size -= 1
        if entry.parent:
            if children := self._children.pop(entry.parent) - 1:
                self._children[entry.parent] = children
            elif entry.parent in self._deferred:
                self._overdue[self._deferred.pop(entry.parent)] = None

    def _end_tick(self) -> None:
        for key, cohort in list(self._cohorts.items()):
            age = self._tick - cohort.tick
            weight = cohort.weight
            if age >= GHOST_EVIDENCE_TICKS:
                weight -= cohort.evicted
            self._reuse.observe(cohort.kind, age, max(0.0, weight), reused=False)
            if age >= MAX_AGE_TICKS and not cohort.blocks:
                del self._cohorts[key]
        self._reuse.fit()
        self._tick += 1
        self._victims = None
