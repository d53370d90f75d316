"""What the router believes one worker has cached. A hint: the worker judges again for itself."""

from kvtransfer.layout import PoolId
from workers.cache.capacity import TARGET, Capacity
from workers.cache.geometry import longest_hit
from workers.protocol import CacheEvents


class CacheIndex:
    def __init__(self, capacity: Capacity) -> None:
        self._block_size = capacity.block_size
        self._stored: dict[PoolId, set[bytes]] = {
            pool: set() for pool in capacity.blocks if pool.model == TARGET
        }

    def apply(self, events: CacheEvents) -> None:
        for pool, stored in self._stored.items():
            if events.is_snapshot:
                stored.clear()
            for block_hash, present in events.changes.get(pool, {}).items():
                (stored.add if present else stored.discard)(block_hash)

    def hit(self, hashes: list[bytes], limit: int) -> int:
        return longest_hit(hashes, limit, self._stored, self._block_size)
