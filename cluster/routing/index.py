"""What the router believes the workers have cached. A hint: a worker judges again for itself.

Each hash maps to a set of bits, so one walk along a prompt answers for every worker. A worker has
two bits: the lower says that its device has the block, and the upper that it is in memory.
A disk has many times more blocks, so those are in plain sets, which are quick to fill and to drop.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import NamedTuple

from kvtransfer.layout import PoolId
from workers.protocol.capacity import TARGET, Capacity
from workers.protocol.messages import CacheEvents
from workers.protocol.prefix_hits import longest_hits

# Each look-up misses the processor's caches. A prefix outlasts its continuation, so gaps are rare,
# and a long prompt is first looked up at intervals.
MAX_PROBES = 64


class Geometry(NamedTuple):
    """What two workers must agree on to share KV. An update may run two side by side."""

    block_size: int
    pools: tuple[PoolId, ...]  # the target's


def geometry_of(capacity: Capacity) -> Geometry:
    return Geometry(capacity.block_size, tuple(p for p in capacity.blocks if p.model == TARGET))


@dataclass
class _Member:
    """The block hashes that one worker has in each pool, by tier."""

    geometry: Geometry
    has_host_tier: bool
    device: dict[PoolId, set[bytes]] = field(default_factory=lambda: defaultdict(set))
    host: dict[PoolId, set[bytes]] = field(default_factory=lambda: defaultdict(set))
    disk: dict[PoolId, set[bytes]] = field(default_factory=dict)

    def holds(self, pool: PoolId, block_hash: bytes) -> bool:
        on_disk = block_hash in self.disk.get(pool, ())
        return on_disk or block_hash in self.device[pool] or block_hash in self.host[pool]


class Hits(NamedTuple):
    """The lengths in tokens of one prompt's hits on all workers, by their index ids."""

    by_bit: list[int]  # the upper is 0 for a worker with no host tier
    with_disk: dict[int, int]  # only where the disk makes it longer

    @property
    def longest(self) -> int:
        return max([*self.by_bit, *self.with_disk.values()], default=0)

    def on_device(self, index_id: int) -> int:
        return self.by_bit[2 * index_id]

    def in_memory(self, index_id: int) -> int:
        return self.by_bit[2 * index_id + 1] or self.by_bit[2 * index_id]

    def anywhere(self, index_id: int) -> int:
        return self.with_disk.get(index_id) or self.in_memory(index_id)


class CacheIndex:
    """The router's index of all workers' prefix caches, kept up to date by their events."""

    def __init__(self) -> None:
        self.members: dict[int, _Member] = {}  # by index id
        self.holders: dict[PoolId, Counter[bytes]] = defaultdict(Counter)  # 0 if it is missing
        self._bits: Counter[Geometry] = Counter()  # of all the workers with each geometry
        self._ids_used = 0
        self._with_disk: dict[int, _Member] = {}

    def add(self, capacity: Capacity) -> int:
        """Add a worker, and return its index id. Its bits are twice that number, and the next."""
        index_id = next(id for id in range(self._ids_used + 1) if id not in self.members)
        self._ids_used = max(self._ids_used, index_id + 1)
        self.members[index_id] = member = _Member(geometry_of(capacity), capacity.host_blocks > 0)
        self._bits[member.geometry] |= (0b11 if member.has_host_tier else 0b01) << 2 * index_id
        return index_id

    def remove(self, index_id: int) -> None:
        self.clear(index_id)
        self._bits[self.members.pop(index_id).geometry] &= ~(0b11 << 2 * index_id)
        self._bits = +self._bits  # drops a geometry that has no worker left

    def is_empty(self, index_id: int) -> bool:
        """Whether a worker's device has cached nothing."""
        return not any(self.members[index_id].device.values())

    def clear(self, index_id: int) -> None:
        member = self.members[index_id]
        member.disk = {}
        self._with_disk.pop(index_id, None)
        device, host = (
            {pool: dict.fromkeys(hashes, False) for pool, hashes in tier.items()}
            for tier in (member.device, member.host)
        )
        self.apply(index_id, CacheEvents(device, host))

    def apply(self, index_id: int, events: CacheEvents) -> None:
        if events.is_snapshot:
            self.clear(index_id)
        member, others = self.members[index_id], ~(0b11 << 2 * index_id)
        for pool, is_stored in events.disk.items():
            self._with_disk[index_id], on_disk = member, member.disk.setdefault(pool, set())
            on_disk.difference_update(is_stored)
            on_disk.update(compress(is_stored, is_stored.values()))
        host_bits = (0b10 if member.has_host_tier else 0) << 2 * index_id
        device_bits = host_bits | 1 << 2 * index_id
        for pool in member.geometry.pools:
            holders, device, host = self.holders[pool], member.device[pool], member.host[pool]
            for stored, changes in (device, events.device), (host, events.host):
                for block_hash, present in changes.get(pool, {}).items():
                    if present:
                        stored.add(block_hash)
                    else:
                        stored.discard(block_hash)
                    if block_hash in device:
                        own = device_bits
                    else:
                        own = host_bits if block_hash in host else 0
                    if bits := holders.get(block_hash, 0) & others | own:
                        holders[block_hash] = bits
                    else:
                        holders.pop(block_hash, None)

    def hits(self, hashes: Callable[[int], list[bytes]], limit: int) -> Hits:
        """Look a prompt up, as far as `limit` tokens. `hashes` gives them for a block size."""
        hits = [0] * (2 * self._ids_used)
        for (block_size, pools), workers in self._bits.items():
            holders = {pool: self.holders[pool].__getitem__ for pool in pools}
            stride = limit // block_size // MAX_PROBES + 1
            found = longest_hits(hashes(block_size), limit, holders, block_size, workers, stride)
            found.pop(0, None)
            for tokens, bits in found.items():
                while bits:
                    bit = bits.bit_length() - 1
                    hits[bit] = tokens
                    bits ^= 1 << bit
        found_hits = Hits(hits, {})
        for index_id, member in self._with_disk.items():
            in_memory = found_hits.in_memory(index_id)
            if (tokens := _hit_with_disk(member, hashes, in_memory, limit)) > in_memory:
                found_hits.with_disk[index_id] = tokens
        return found_hits


def _hit_with_disk(
    member: _Member, hashes: Callable[[int], list[bytes]], in_memory: int, limit: int
) -> int:
    block_size, pools = member.geometry
    own = hashes(block_size)
    if not (following := own[in_memory // block_size : in_memory // block_size + 1]):
        return 0
    # Most disks lack the very next block, which one look shows.
    if any(pool.spec.needs_whole_prefix and not member.holds(pool, *following) for pool in pools):
        return 0
    holders = {pool: partial(member.holds, pool) for pool in pools}
    (tokens,) = longest_hits(
        own, limit, holders, block_size, 1, limit // block_size // MAX_PROBES + 1
    )
    return tokens
