"""How much a worker can hold and do at once. The ingress refuses by the same rule as the worker."""

from msgspec import Struct

from kvtransfer.layout import PoolId
from workers.cache.geometry import Footprint

TARGET = "target"


class Capacity(Struct, frozen=True):
    block_size: int
    blocks: dict[PoolId, int]
    batch_tokens: dict[str, int]  # tokens per step, for each model
    sequences: int  # sequences per step
    host_blocks: int = 0  # in host memory, for each of the target's pools

    def peak_blocks(self, footprint: Footprint, pool: PoolId) -> int:
        return footprint.peak_blocks(pool.window, self.block_size, self.batch_tokens[pool.model])

    def fits(self, footprint: Footprint) -> bool:
        """Whether it could run with the worker to itself."""
        return all(self.peak_blocks(footprint, pool) <= n for pool, n in self.blocks.items())
