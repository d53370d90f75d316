"""One pool of blocks: who uses each, and which unused ones still hold reusable KV."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from kvtransfer.layout import PoolId
from workers.core.cache.eviction import EvictionPolicy, LearnedEviction
from workers.core.cache.reuse import BlockUse
from workers.protocol.messages import PoolStatus


class Victim(NamedTuple):
    """A cached block that is marked for eviction."""

    block: int
    hash: bytes


class BlockPool:
    """Reference counts, pins and the prefix cache of one pool."""

    def __init__(self, id: PoolId, blocks: int, eviction: EvictionPolicy | None = None) -> None:
        self.id = id
        self.blocks = blocks
        self.by_hash: dict[bytes, int] = {}
        self.hash_of: dict[int, bytes] = {}
        self.evictions = [0] * blocks  # how often each has lost its contents
        # For the disk tier, if there is one: the blocks cached or used since it last looked.
        self.recent: OrderedDict[int, None] | None = None
        self._users = [0] * blocks  # references, those of pins included
        self._pins: dict[int, int] = {}
        self._free = list(reversed(range(blocks)))
        if eviction is None:
            eviction = LearnedEviction(blocks, keeps_prefixes=id.spec.needs_whole_prefix)
        self._cached = eviction  # unused
        self._marked: OrderedDict[int, Victim] = OrderedDict()  # unused, and the next to go
        self._changes: dict[bytes, bool] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached) + len(self._marked)

    @property
    def filled(self) -> int:
        """The blocks that are in use or cached."""
        return self.blocks - len(self._free)

    def can_allocate(self, blocks: int) -> bool:
        return blocks <= len(self._free) or blocks <= self.available

    def in_use(self, block: int) -> bool:
        return self._users[block] > 0

    def count_unshared(self, blocks: Iterable[int]) -> int:
        """How many of these blocks have only one user."""
        return list(map(self._users.__getitem__, blocks)).count(1)

    def allocate(self) -> int:
        if self._free:
            block = self._free.pop()
        else:
            marked = self._marked
            block = marked.popitem(last=False)[0] if marked else self._cached.evict()
            evicted = self.hash_of.pop(block)
            del self.by_hash[evicted]
            self._changes[evicted] = False
            self.evictions[block] += 1
        self._users[block] = 1
        return block

    def mark_for_eviction(self, allocations: int) -> list[Victim]:
        """Settle what the next allocations will evict, and return what is new of that.

        A marked block is still cached, and `touch` spares it.
        """
        count = min(len(self._cached), allocations - len(self._free) - len(self._marked))
        blocks = [self._cached.evict() for _ in range(count)]
        victims = {block: Victim(block, self.hash_of[block]) for block in blocks}
        self._marked.update(victims)
        return list(victims.values())

    def is_still_marked(self, victim: Victim) -> bool:
        """Whether a block is still marked, in which case nothing has written to it since."""
        return self._marked.get(victim.block) is victim

    def touch(self, blocks: Iterable[int]) -> None:
        """Add a reference to each of these blocks, which are in use or cached."""
        for block in blocks:
            if not self._users[block]:
                self._marked.pop(block, None)
                self._cached.remove(block)
            self._users[block] += 1

    def note_seen(self, blocks: Iterable[int]) -> None:
        self._cached.on_seen(filter(self.hash_of.__contains__, blocks))

    def note_use(self, blocks: Iterable[int], use: BlockUse) -> None:
        """Tell the eviction policy how blocks were used. A pin may outlast that use."""
        if not (cached := list(filter(self.hash_of.__contains__, blocks))):
            return
        self._cached.on_used(cached, use)
        if self.recent is not None:
            self.recent.update(dict.fromkeys(cached))

    def release(self, blocks: Iterable[int]) -> None:
        """Drop a reference to each. Other things being equal, the first is evicted first."""
        for block in blocks:
            assert self._users[block] > self._pins.get(block, 0)
            self._users[block] -= 1
            if self._users[block]:
                continue
            if block in self.hash_of:
                self._cached.add(block)
            else:
                self._free.append(block)

    def pin(self, blocks: list[int]) -> None:
        for block in blocks:
            self.touch([block])
            self._pins[block] = self._pins.get(block, 0) + 1

    def unpin(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a prefix should outlast its continuation
            if (pins := self._pins.pop(block) - 1) > 0:
                self._pins[block] = pins
            self.release([block])

    def cache_block(self, block: int, block_hash: bytes, parent: bytes | None = None) -> None:
        """Put a full block into the prefix cache, unless that has an equal one."""
        if block_hash not in self.by_hash:
            self.by_hash[block_hash] = block
            self.hash_of[block] = block_hash
            self._changes[block_hash] = True
            self._cached.on_cached(block, block_hash, self.by_hash.get(parent) if parent else None)
            if self.recent is not None:
                self.recent[block] = None

    def take_changes(self) -> dict[bytes, bool]:
        """Whether the pool now has each hash that came or went since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def status(self) -> PoolStatus:
        free, pinned, available = len(self._free), len(self._pins), self.available
        held = self.blocks - available - pinned
        return PoolStatus(
            self.id.model,
            self.id.spec.visible_tokens,
            self.blocks,
            free,
            available - free,
            held,
            pinned,
            self.id.spec.holds_states,
        )
