"""What one step leaves on the device for the next."""

from torch import Tensor

from workers.backends.attention import Upload
from workers.decoding.indices import upload_ints


class SlotBuffer:
    """`depth` rows for each slot. A sequence keeps its slot, and the buffer only ever grows."""

    def __init__(self, like: Tensor, upload: Upload, depth: int = 1) -> None:
        self._rows = like.new_zeros(0, *like.shape[1:])
        self._upload = upload
        self._depth = depth

    def write(self, places: list[tuple[int, int]], values: Tensor) -> None:
        """A place is a slot and one of its rows."""
        old = self._rows
        if (needed := (max(places)[0] + 1) * self._depth) > len(old):
            self._rows = old.new_zeros(2 * needed, *old.shape[1:])
            self._rows[: len(old)] = old
        self._rows[self._indices(places)] = values

    def read(self, places: list[tuple[int, int]]) -> Tensor:
        return self._rows[self._indices(places)]

    def _indices(self, places: list[tuple[int, int]]) -> Tensor:
        return upload_ints(self._upload, [slot * self._depth + row for slot, row in places])
