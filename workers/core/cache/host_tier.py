"""A second cache in host memory, for the blocks that the device evicts.

A block is saved a while before its eviction, so no step waits for a copy. Nothing holds it
meanwhile: if it is evicted first after all, its copy is thrown away.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from kvtransfer.layout import PoolId
from workers.core.cache.eviction import LruEviction
from workers.core.cache.pool import BlockPool, Victim
from workers.protocol.capacity import Capacity

SAVED_AHEAD = 0.25  # of a device pool


class BlockCopy(NamedTuple):
    """A block to copy between a pool's device and host tiers."""

    pool: PoolId
    source: int
    destination: int


class HostCopy(NamedTuple):
    """Blocks to copy from the device to host memory, or back."""

    to_host: bool
    blocks: list[BlockCopy]
    is_staged: bool = False  # the host's blocks are the disk tier's staging buffers


class HostTier:
    """Decides the copies. The engine makes them in order, and reports each to `on_copied`."""

    def __init__(self, device: Mapping[PoolId, BlockPool], capacity: Capacity) -> None:
        # These pools see copies, not the requests that a learned policy would need.
        self.pools = {
            id: BlockPool(id, capacity.host_blocks_of(id), LruEviction())
            for id in device
            if capacity.host_blocks
        }
        self._device = device
        self._due: list[HostCopy] = []
        self._under_way: deque[tuple[HostCopy, Callable[[], None]]] = deque()

    def holds(self, pool: PoolId, block_hash: bytes) -> bool:
        return bool(self.pools) and block_hash in self.pools[pool].by_hash

    def load(self, wanted: Iterable[tuple[PoolId, bytes, int]], then: Callable[[], None]) -> None:
        """Copy the block with each hash to a held block of the device."""
        blocks = [BlockCopy(id, self.pools[id].by_hash[own], block) for id, own, block in wanted]
        for copy in blocks:
            self.pools[copy.pool].touch([copy.source])

        def finish() -> None:
            for copy in reversed(blocks):
                self.pools[copy.pool].release([copy.source])
            then()

        self.start(HostCopy(False, blocks), finish)

    def start(self, copy: HostCopy, finish: Callable[[], None]) -> None:
        self._due.append(copy)
        self._under_way.append((copy, finish))

    def take_copies(self) -> list[HostCopy]:
        for id, host in self.pools.items():
            device = self._device[id]
            self._save(device, host, device.mark_for_eviction(int(device.blocks * SAVED_AHEAD)))
        due, self._due = self._due, []
        return due

    def on_copied(self) -> HostCopy:
        copy, finish = self._under_way.popleft()
        finish()
        return copy

    def _save(self, device: BlockPool, host: BlockPool, victims: list[Victim]) -> None:
        saves = []
        for victim in victims:
            if victim.hash in host.by_hash:  # it was restored from there; renew its place
                host.touch([host.by_hash[victim.hash]])
                host.release([host.by_hash[victim.hash]])
            elif host.available:
                saves.append((victim, host.allocate()))

        def finish() -> None:
            for victim, block in saves:
                if device.is_still_marked(victim):
                    host.cache_block(block, victim.hash)
                host.release([block])

        if saves:
            blocks = [BlockCopy(host.id, victim.block, block) for victim, block in saves]
            self.start(HostCopy(True, blocks), finish)
