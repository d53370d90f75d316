"""Linear layers in the layout of `avx512.c`."""

import ctypes

import torch
from torch import Tensor
from torch.nn.functional import pad

from workers.backends.huge_pages import prefer_huge_pages

COLUMNS = 32
ARENA_ELEMENTS = 1 << 27  # only what is written takes memory


class TileMemory:
    """Weights end to end, since most are smaller than a huge page."""

    def __init__(self) -> None:
        self._spare = torch.empty(0, dtype=torch.bfloat16)

    def copy_of(self, tensor: Tensor) -> Tensor:
        if tensor.numel() > len(self._spare):
            size = max(ARENA_ELEMENTS, tensor.numel())
            self._spare = prefer_huge_pages(self._spare.new_empty(size))
        own, self._spare = self._spare[: tensor.numel()], self._spare[tensor.numel() :]
        return own.view(tensor.shape).copy_(tensor)


class TiledLinear:
    def __init__(
        self, library: ctypes.CDLL, memory: TileMemory, weight: Tensor, bias: Tensor | None
    ) -> None:
        self._width, depth = weight.shape
        padding = -self._width % COLUMNS
        tiles = pad(weight, (0, 0, 0, padding)).view(-1, COLUMNS, depth // 2, 2).transpose(1, 2)
        self._tiles = memory.copy_of(tiles)
        self._bias = None if bias is None else pad(bias.float(), (0, padding))
        pointers = self._tiles.data_ptr(), 0 if self._bias is None else self._bias.data_ptr()
        self._weights = (ctypes.c_int64 * 4)(*pointers, depth, self._width)
        self._kernel = library.linear

    def __call__(self, x: Tensor) -> Tensor:
        x, rows = x.contiguous(), x.shape[0]
        out = x.new_empty(rows, self._width)
        self._kernel(self._weights, x.data_ptr(), out.data_ptr(), rows)
        return out
