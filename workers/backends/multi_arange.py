"""Many ranges at once, for positions and indices."""

import torch
from torch import Tensor

# The arithmetic is in int64, which holds every value of these.
_DTYPES = torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32


def multi_arange(
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    steps: Tensor | None = None,
    output_length: int | None = None,
) -> Tensor:
    """The concatenation of `arange(start, end, step)` for each range, in the inputs' dtype.

    Starts default to 0 and steps to 1. A range is empty unless its step leads towards its end, so
    a step of 0 gives nothing: to refuse it would take a wait for the device. There is no such wait
    when `output_length`, the result's exact length, is given. `end - start` must fit in int64.
    """
    if ends is None:
        raise ValueError("ends is required")
    given = [tensor for tensor in (starts, ends, steps) if tensor is not None]
    if ends.dim() != 1 or len({(t.shape, t.dtype, t.device) for t in given}) > 1:
        raise ValueError("starts, ends and steps must be 1-D, and alike in shape, dtype and device")
    if ends.dtype not in _DTYPES:
        raise ValueError(f"ranges must be of integers that fit in int64, not {ends.dtype}")

    spans = ends.long() if starts is None else ends.long() - starts.long()
    if steps is None:
        lengths = spans.clamp(min=0)
    else:
        steps = steps.long()
        directions = steps.sign()
        lengths = (spans - directions) // steps.where(steps != 0, 1) + 1
        lengths = lengths.where(spans.sign() * directions > 0, 0)
    owners = torch.repeat_interleave(lengths, output_size=output_length)
    values = torch.arange(len(owners), device=ends.device) - (lengths.cumsum(0) - lengths)[owners]
    if steps is not None:
        values *= steps[owners]
    if starts is not None:
        values += starts.long()[owners]
    return values.to(ends.dtype)
