"""What a worker's KV means, byte for byte. Two workers exchange blocks only if theirs agree."""

import math
from typing import NamedTuple

from msgspec import Struct

PROTOCOL_VERSION = 5


class PoolId(NamedTuple):
    model: str
    window: int | None  # None is full attention


# Block ids repeat between pools, so an id never travels without its pool.
BlockIds = dict[PoolId, list[int]]
# For each pool, the block id at each position; position i holds the sequence's i-th block.
Placement = dict[PoolId, dict[int, int]]


class Slice(NamedTuple):
    """Some of the bytes of a whole block. A range of heads is one."""

    start: int
    end: int

    def overlap(self, other: "Slice") -> "Slice | None":
        start, end = max(self.start, other.start), min(self.end, other.end)
        return Slice(start, end) if start < end else None


Slices = dict[PoolId, Slice]


class PoolLayout(Struct, frozen=True):
    """A pool whose blocks are each laid out as `[kv_head, layer, 2, token, dim]`."""

    id: PoolId
    layers: tuple[int, ...]
    kv_heads: int
    head_dim: int

    def block_shape(self, block_size: int) -> tuple[int, ...]:
        return self.kv_heads, len(self.layers), 2, block_size, self.head_dim


class Layout(Struct, frozen=True):
    dtype: str
    block_size: int
    pools: tuple[PoolLayout, ...]
    # Whatever else decides the values in a block, by name: RoPE, weights and so on.
    identity: dict[str, str]
    protocol_version: int = PROTOCOL_VERSION
    is_fp8: bool = False  # computed in `dtype`, but kept as E4M3

    def token_bytes(self) -> dict[PoolId, int]:
        element_bytes = 1 if self.is_fp8 else 4 if self.dtype == "float32" else 2
        return {pool.id: element_bytes * math.prod(pool.block_shape(1)) for pool in self.pools}

    def mismatch(self, other: "Layout") -> str | None:
        """Name the first field that differs, with both values."""
        ours, theirs = self._fields(), other._fields()
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                return f"{name} differs: {ours.get(name)} and {theirs.get(name)}"
        return None

    def _fields(self) -> dict[str, object]:
        return {
            "protocol_version": self.protocol_version,
            "dtype": self.dtype,
            "kv_cache_dtype": "fp8" if self.is_fp8 else "auto",
            "block_size": self.block_size,
            "models": sorted({pool.id.model for pool in self.pools}),
            "windows": [pool.id.window for pool in self.pools],
            "layers": [pool.layers for pool in self.pools],
            "kv_heads": [pool.kv_heads for pool in self.pools],
            "head_dim": [pool.head_dim for pool in self.pools],
            **self.identity,
        }
