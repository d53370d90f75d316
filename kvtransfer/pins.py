"""Pins keep source blocks intact while a write reads them, whatever becomes of their request."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from kvtransfer.layout import BlockIds, PoolId
from kvtransfer.transport import WriteId


class PinnablePool(Protocol):
    def pin(self, blocks: Iterable[int]) -> None: ...

    def unpin(self, blocks: Iterable[int]) -> None: ...


class Pins:
    def __init__(self, pools: Mapping[PoolId, PinnablePool]) -> None:
        self._pools = pools
        self._held: dict[WriteId, BlockIds] = {}

    def __len__(self) -> int:
        return len(self._held)

    def pin(self, owner: WriteId, blocks: BlockIds) -> BlockIds:
        assert owner not in self._held
        for pool, ids in blocks.items():
            self._pools[pool].pin(ids)
        self._held[owner] = blocks
        return blocks

    def release(self, owner: WriteId) -> None:
        """Pins are counted, so a second release must do nothing: it would drop another's pin."""
        self._unpin(self._held.pop(owner, {}))

    def _unpin(self, blocks: BlockIds) -> None:
        for pool, ids in blocks.items():
            self._pools[pool].unpin(ids)
