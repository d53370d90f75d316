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

# Workers can share KV only within one, though an update may run two side by side.
Geometry = tuple[int, tuple[PoolId, ...]]


def geometry_of(capacity: Capacity) -> Geometry:
    return capacity.block_size, tuple(pool for pool in capacity.blocks if pool.model == TARGET)


@dataclass
class _Member:
    geometry: Geometry
    has_host_tier: bool
    device: dict[PoolId, set[bytes]] = field(default_factory=lambda: defaultdict(set))
    host: dict[PoolId, set[bytes]] = field(default_factory=lambda: defaultdict(set))


class CacheIndex:
    def __init__(self) -> None:
        self.members: dict[int, _Member] = {}  # by slot
        self.holders: dict[PoolId, Counter[bytes]] = defaultdict(Counter)  # 0 if it is missing
        self._bits: Counter[Geometry] = Counter()
        self._slots = 0

    def add(self, capacity: Capacity) -> int:
        """Returns the worker's slot."""
        slot = next(slot for slot in range(self._slots + 1) if slot not in self.members)
        self._slots = max(self._slots, slot + 1)
        self.members[slot] = member = _Member(geometry_of(capacity), capacity.host_blocks > 0)
        self._bits[member.geometry] |= (3 if member.has_host_tier else 1) << 2 * slot
        return slot

    def remove(self, slot: int) -> None:
        self.clear(slot)
        self._bits[self.members.pop(slot).geometry] &= ~(3 << 2 * slot)
        self._bits = +self._bits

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
        member, others = self.members[slot], ~(3 << 2 * slot)
        host_bits = (2 if member.has_host_tier else 0) << 2 * slot
        device_bits = host_bits | 1 << 2 * slot
        for pool in member.geometry[1]:
            holders, device, host = self.holders[pool], member.device[pool], member.host[pool]
            for stored, changes in (device, events.device), (host, events.host):
                for block_hash, present in changes.get(pool, {}).items():
                    (stored.add if present else stored.discard)(block_hash)
                    own = device_bits if block_hash in device else host_bits * (block_hash in host)
                    if bits := holders.get(block_hash, 0) & others | own:
                        holders[block_hash] = bits
                    else:
                        holders.pop(block_hash, None)

    def hits(self, hashes: Callable[[int], list[bytes]], limit: int) -> list[int]:
        """Two for each slot: on the device, then in both tiers if there are two."""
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
