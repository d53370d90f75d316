"""Pins keep source blocks intact until their transfer ends, whatever becomes of their request."""

from collections.abc import Mapping
from typing import Protocol

from kvtransfer.layout import BlockIds, PoolId


class PinnablePool(Protocol):
    """A block pool that counts pins, and reuses no block that has one."""

    def pin(self, blocks: list[int]) -> None: ...

    def unpin(self, blocks: list[int]) -> None: ...


class Pins:
    """The blocks that each open transfer has pinned, by pool."""

    def __init__(self, pools: Mapping[PoolId, PinnablePool]) -> None:
        self._pools = pools
        self._held: dict[str, BlockIds] = {}

    def __len__(self) -> int:
        return len(self._held)

    def pin(self, transfer: str, blocks: BlockIds) -> BlockIds:
        """Pin more blocks for a transfer, and return all that it has pinned so far."""
        held = self._held.setdefault(transfer, {})
        for pool, ids in blocks.items():
            self._pools[pool].pin(ids)
            held.setdefault(pool, []).extend(ids)
        return held

    def release(self, transfer: str) -> None:
        """Unpin all of a transfer's blocks.

        Pins are counted, so a second release must do nothing: it would drop another transfer's pin.
        """
        self._unpin(self._held.pop(transfer, {}))

    def _unpin(self, blocks: BlockIds) -> None:
        for pool, ids in blocks.items():
            self._pools[pool].unpin(ids)
