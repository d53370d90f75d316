"""Linear layers and embeddings whose weights lie in tiles of 32 columns.

A tile is `[inputs // 2, 32, 2]` in bfloat16, and `[inputs, 32]` in float16.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from workers.backends.cpu.native.huge_pages import prefer_huge_pages
from workers.backends.cpu.native.launcher import Launcher

COLUMNS = 32
ARENA_ELEMENTS = 1 << 27  # only what is written takes memory


class TileMemory:
    """An arena that lays 16-bit weights end to end, since most are smaller than a huge page."""

    def __init__(self) -> None:
        self._spare = torch.empty(0, dtype=torch.bfloat16)

    def copy_of(self, tensor: Tensor) -> Tensor:
        if tensor.numel() > len(self._spare):
            size = max(ARENA_ELEMENTS, tensor.numel())
            self._spare = prefer_huge_pages(self._spare.new_empty(size))
        own, self._spare = self._spare[: tensor.numel()], self._spare[tensor.numel() :]
        return own.view(tensor.dtype).view(tensor.shape).copy_(tensor)


class TiledLinear:
    """A linear layer on the native kernel. If gated, its weight's halves are the gate and up."""

    def __init__(
        self,
        launcher: Launcher,
        memory: TileMemory,
        weight: Tensor,
        bias: Tensor | None = None,
        is_gated: bool = False,
    ) -> None:
        self._launcher, self._is_gated = launcher, is_gated
        parts = 2 if is_gated else 1
        self._outputs, self._inputs = len(weight) // parts, weight.shape[1]
        interleaved = 2 if weight.dtype == torch.bfloat16 else 1
        tiles = _in_tiles(weight, parts).view(-1, COLUMNS, self._inputs // interleaved, interleaved)
        self._tiles = memory.copy_of(tiles.transpose(1, 2))
        self._bias = 0 if bias is None else _in_tiles(bias.float()[:, None], parts)

    def __call__(self, x: Tensor) -> Tensor:
        x, launcher = x.contiguous(), self._launcher
        out = launcher.empty(len(x), self._outputs)
        layer = self._tiles, self._bias, self._inputs, self._outputs, self._is_gated
        launcher.launch(launcher.library.call("linear", x, out, *layer), len(x))
        return out

    def look_up(self, tokens: Tensor) -> Tensor:
        """Return these rows of the weight, as an embedding does."""
        tokens, launcher = tokens.contiguous(), self._launcher
        out = launcher.empty(len(tokens), self._inputs)
        call = launcher.library.call(
            "look_up", tokens, out, self._tiles, self._inputs, self._outputs
        )
        launcher.launch(call, len(tokens))
        return out


def _in_tiles(weight: Tensor, parts: int) -> Tensor:
    """Regroup the rows so that each tile has as many from every part. Zeros pad the last tile."""
    by_part, share = weight.reshape(parts, -1, weight.shape[1]), COLUMNS // parts
    padded = pad(by_part, (0, 0, 0, -by_part.shape[1] % share))
    return padded.view(parts, -1, share, weight.shape[1]).transpose(0, 1).contiguous()
