"""Which unused block a pool gives up next."""

from collections import OrderedDict
from typing import Protocol


class Eviction(Protocol):
    """Orders one pool's blocks that are cached and unused."""

    def __len__(self) -> int: ...

    def add(self, block: int) -> None: ...

    def remove(self, block: int) -> None:
        """It is in use again."""

    def evict(self) -> int: ...


class Lru:
    def __init__(self) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()  # least recent first

    def __len__(self) -> int:
        return len(self._blocks)

    def add(self, block: int) -> None:
        self._blocks[block] = None

    def remove(self, block: int) -> None:
        del self._blocks[block]

    def evict(self) -> int:
        return self._blocks.popitem(last=False)[0]
