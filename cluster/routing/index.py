"""What the router believes the workers have cached. A hint: a worker judges again for itself.

Each hash maps to a set of bits, so one walk along a prompt answers for every worker. A worker has
two bits: the lower says that its device has the block, and the upper that either of its tiers does.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from kvtransfer.layout import PoolId
from workers.protocol.capacity import TARGET, Capacity
from workers.protocol.messages import CacheEvents
from workers.protocol.prefix_hits import longest_hits

# Each look-up misses the processor's caches. A prefix outlasts its continuation, so gaps are rare,
# and a long prompt is first looked up at intervals.
MAX_PROBES = 64

# A block size and the target's pools. Workers share KV only if theirs are equal, and an update may
# run two geometries side by side.
Geometry = tuple[int, tuple[PoolId, ...]]


def geometry_of(capacity: Capacity) -> Geometry:
    return capacity.block_size, tuple(pool for pool in capacity.blocks if pool.model == TARGET)


@dataclass
class _Member:
    """The block hashes that one worker has in each pool, on its device and in its host tier."""

    geometry: Geometry
    has_host_tier: bool
    device: dict[PoolId, set[bytes]] = field(default_factory=lambda: defaultdict(set))
    host: dict[PoolId, set[bytes]] = field(default_factory=lambda: defaultdict(set))


class CacheIndex:
    """The router's index of all workers' prefix caches, kept up to date by their events."""

    def __init__(self) -> None:
        self.members: dict[int, _Member] = {}  # by slot
        self.holders: dict[PoolId, Counter[bytes]] = defaultdict(Counter)  # 0 if it is missing
        self._bits: Counter[Geometry] = Counter()  # of all the workers with each geometry
        self._slots = 0

    def add(self, capacity: Capacity) -> int:
        """Add a worker, and return its slot. Its bits are `2 * slot` and `2 * slot + 1`."""
        slot = next(slot for slot in range(self._slots + 1) if slot not in self.members)
        self._slots = max(self._slots, slot + 1)
        self.members[slot] = member = _Member(geometry_of(capacity), capacity.host_blocks > 0)
        self._bits[member.geometry] |= (0b11 if member.has_host_tier else 0b01) << 2 * slot
        return slot

    def remove(self, slot: int) -> None:
        self.clear(slot)
        self._bits[self.members.pop(slot).geometry] &= ~(0b11 << 2 * slot)
        self._bits = +self._bits  # drops a geometry that has no worker left

    def clear(self, slot: int) -> None:
        member = self.members[slot]
        device, host = (
            {pool: dict.fromkeys(hashes, False) for pool, hashes in tier.items()}
            for tier in (member.device, member.host)
        )
        self.apply(slot, CacheEvents(device, host))

    def apply(self, slot: int, events: CacheEvents) -> None:
        if events.is_snapshot:
            self.clear(slot)
        member, others = self.members[slot], ~(0b11 << 2 * slot)
        host_bits = (0b10 if member.has_host_tier else 0) << 2 * slot
        device_bits = host_bits | 1 << 2 * slot
        for pool in member.geometry[1]:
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

    def hits(self, hashes: Callable[[int], list[bytes]], limit: int) -> list[int]:
        """Return two hit lengths in tokens for each slot, each at most `limit`.

        The first is on the device. The second is over both tiers, or 0 if there is no host tier.
        """
        hits = [0] * (2 * self._slots)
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
        return hits
