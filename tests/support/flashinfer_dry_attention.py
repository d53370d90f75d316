"""FlashInfer's paged attention kernel in PyTorch, for the dry run."""

from itertools import product
from math import ceil

import torch

HND = 1
CAUSAL, CUSTOM, MULTI_ITEM = 1, 2, 3
# The kernel's tiles vary with the card and the batch: the least of queries, and the ends for keys.
QUERY_TILE, KEY_TILES = 16, (16, 512)

mask_modes = set()  # those that have run


def paged_attention(*arguments):
    q, k, v, q_starts, page_starts, pages, last_lengths, out = arguments[3:11]
    mode, layout, window_left = arguments[12:15]
    soft_cap, scale = arguments[24:26]
    assert layout == HND and k.stride() == v.stride() and q.stride(-1) == 1
    assert q.dtype == out.dtype in (torch.float16, torch.bfloat16)
    assert k.dtype == v.dtype in (q.dtype, torch.float8_e4m3fn)
    assert q.shape[-1] in (64, 128, 256, 512)
    assert {t.dtype for t in (q_starts, page_starts, pages, last_lengths)} == {torch.int32}
    page_size, group = k.shape[2], q.shape[1] // k.shape[1]
    mask_modes.add(mode)
    for row, last_length in enumerate(last_lengths.tolist()):
        assert 1 <= last_length <= page_size
        own = pages[page_starts[row] : page_starts[row + 1]]
        length = (len(own) - 1) * page_size + last_length
        keys, values = (x[own].transpose(0, 1).flatten(1, 2)[:, :length].float() for x in (k, v))
        rows = slice(q_starts[row], q_starts[row + 1])
        queries = q[rows].float().transpose(0, 1)
        distance = torch.arange(length - queries.shape[1], length)[:, None] - torch.arange(length)
        visible = (distance >= 0) | (mode not in (CAUSAL, MULTI_ITEM))
        visible &= (distance <= window_left) | (window_left < 0)
        if mode == CUSTOM:
            visible &= custom_mask(row, distance.shape, *arguments[16:18])
        if mode == MULTI_ITEM:
            visible &= item_mask(row, distance, group, *arguments[19:22], arguments[28])
        scores = queries @ keys.repeat_interleave(group, 0).mT * scale
        if soft_cap > 0:  # before any mask, as `logits_transform` in prefill.cuh
            scores = soft_cap * torch.tanh(scores / soft_cap)
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        out[rows] = (weights @ values.repeat_interleave(group, 0)).transpose(0, 1)


def custom_mask(row, shape, packed, first_bytes):
    """As `DefaultAttention` in variants.cuh."""
    packed = read_on_device(packed, torch.uint8)
    first_bytes = read_on_device(first_bytes, torch.int32)
    offsets = torch.arange(shape.numel()).view(shape)
    return (packed[first_bytes[row] + offsets // 8] >> offsets % 8 & 1).bool()


def item_mask(row, distance, group, prefixes, positions, longest, stride):
    """As `logits_mask_multi_item_scoring` in prefill.cuh, less the tiles that its caller skips."""
    prefix = int(read_on_device(prefixes, torch.uint32)[row])
    longest = int(read_on_device(longest, torch.uint16)[row])
    positions = read_on_device(positions, torch.uint16)
    tokens, length = distance.shape
    in_items = distance[:, 0] >= prefix
    visible = torch.ones_like(distance, dtype=torch.bool)
    own = positions[row * stride + distance[in_items, 0] - prefix]
    visible[in_items] = (torch.arange(length) < prefix) | (distance[in_items] < own[:, None])
    # Each query has a row for each head of a group, so a tile may begin in the middle of one.
    for first_row, tile in product(range(0, tokens * group, QUERY_TILE), KEY_TILES):
        skip_from = ceil(prefix / tile) * tile
        skip_to = max(0, length - tokens + ceil(first_row / group) - longest) // tile * tile
        if skip_from < skip_to:
            assert skip_to + tile <= length, "the tile after a skip is loaded with no bounds check"
            queries = slice(first_row // group, ceil((first_row + QUERY_TILE) / group))
            visible[queries, skip_from:skip_to] = False
    return visible


def read_on_device(tensor, dtype):
    """The kernel gets a bare pointer, so nothing moves or converts it."""
    assert tensor.dtype == dtype and tensor.is_contiguous() and getattr(tensor, "uploaded", False)
    return tensor.long()
