"""What one step leaves on the device for the next."""

from torch import Tensor

from workers.backends.attention import Upload
from workers.core.arrays import Ints


class SlotBuffer:
    """A device tensor indexed by the sequences' slots. It only ever grows."""

    def __init__(self, like: Tensor, upload: Upload) -> None:
        self._rows = like.new_zeros(0, *like.shape[1:])
        self._upload = upload

    def write(self, rows: Ints, values: Tensor) -> None:
        old = self._rows
        if (needed := int(rows.max()) + 1) > len(old):
            self._rows = old.new_zeros(2 * needed, *old.shape[1:])
            self._rows[: len(old)] = old
        self._rows[self._upload(rows)] = values

    def read(self, rows: Ints) -> Tensor:
        return self._rows[self._upload(rows)]
