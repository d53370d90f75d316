"""What one step leaves on the device for the next."""

from torch import Tensor

from workers.backends.attention import Upload
from workers.runner.indices import upload_ints


class SlotBuffer:
    """Rows that go by a sequence's slot, which it keeps. The buffer only ever grows."""

    def __init__(self, like: Tensor, upload: Upload) -> None:
        self._rows = like.new_zeros(0, *like.shape[1:])
        self._upload = upload

    def write(self, rows: list[int], values: Tensor) -> None:
        old = self._rows
        if (needed := max(rows) + 1) > len(old):
            self._rows = old.new_zeros(2 * needed, *old.shape[1:])
            self._rows[: len(old)] = old
        self._rows[upload_ints(self._upload, rows)] = values

    def read(self, rows: list[int]) -> Tensor:
        return self._rows[upload_ints(self._upload, rows)]
