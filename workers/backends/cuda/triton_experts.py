"""A grouped product in Triton, which reads only the weights of the experts that have rows."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class ExpertTile(NamedTuple):
    """The part of the product that one program computes, and its depth in one round."""

    rows: int
    outputs: int
    depth: int


# With few rows for each expert, the time goes on reading weights, which many programs do best.
FEW_ROWS, MANY_ROWS = ExpertTile(16, 64, 128), ExpertTile(64, 128, 64)
USUAL_EXPERTS = 512  # models with up to this many share one kernel, which is the one checked


def triton_grouped_linear(weight: Tensor, x: Tensor, _: Tensor, ends: Tensor) -> Tensor:
    """A `GroupedLinear`, given its contiguous `[expert, output, input]` weight."""
    (experts, outputs, inputs), rows = weight.shape, len(x)
    tile = FEW_ROWS if rows <= FEW_ROWS.rows * experts else MANY_ROWS
    out = x.new_empty(rows, outputs)
    grid = most_row_tiles(rows, tile.rows, experts), triton.cdiv(outputs, tile.outputs)
    grouped_kernel[grid](
        x.contiguous(),
        weight,
        ends,
        experts,
        outputs,
        inputs,
        out,
        EXPERTS=padded_experts(experts),
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        DEPTH=tile.depth,
    )
    return out


def most_row_tiles(rows: int, tile_rows: int, experts: int) -> int:
    """The host does not know the routing, so it launches for the most tiles that there could be."""
    return rows // tile_rows + min(experts, rows)


def padded_experts(experts: int) -> int:
    return max(USUAL_EXPERTS, 1 << (experts - 1).bit_length())


@triton.jit(do_not_specialize=["experts"])
def grouped_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    ends: tl.tensor,
    experts: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The first axis of the grid runs over each expert's tiles of rows in turn."""
    expert, first, end = find_tile(ends, experts, EXPERTS, ROWS)
    if first < end:
        rows = first.to(tl.int64) + tl.arange(0, ROWS)[:, None]
        columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
        has_row, has_column = rows < end, columns < outputs
        own_weight = weight + (expert.to(tl.int64) * outputs + columns) * inputs
        total = tl.full([ROWS, OUTPUTS], 0, tl.float32)
        for start in range(0, inputs, DEPTH):
            depth = start + tl.arange(0, DEPTH)
            left = tl.load(
                x + rows * inputs + depth[None, :], has_row & (depth[None, :] < inputs), 0.0
            )
            right = tl.load(
                own_weight + depth[:, None], has_column & (depth[:, None] < inputs), 0.0
            )
            total = tl.dot(left, right, total)
        tl.store(out + rows * outputs + columns, total, has_row & has_column)


@triton.jit
def find_tile(
    ends: tl.tensor, experts: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's expert, its first row, and the end of that expert's rows.

    For a program that is past the last tile, the end is 0.
    """
    ids = tl.arange(0, EXPERTS)
    row_ends = tl.load(ends + ids, ids < experts, 0)
    row_starts = tl.load(ends + ids - 1, (ids > 0) & (ids < experts), 0)
    tiles = (row_ends - row_starts + ROWS - 1) // ROWS
    is_earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    own_tile = tl.program_id(0) - tl.sum(tl.where(is_earlier, tiles, 0), 0)
    start = tl.load(ends + expert - 1, (expert > 0) & (expert < experts), 0)
    return expert, start + own_tile * ROWS, tl.load(ends + expert, expert < experts, 0)
