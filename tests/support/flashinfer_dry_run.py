"""FlashInfer 0.7.8's own Python, on CPU tensors, with PyTorch in place of what it would compile.

This checks our calls, dtypes and index arithmetic. It says nothing of the kernels themselves.
"""

from itertools import product
from math import ceil
from types import SimpleNamespace
from unittest import mock

import flashinfer
import torch
from torch.nn import functional

from workers.backends import flashinfer_backend, graphs

HND = 1
CAUSAL, CUSTOM, MULTI_ITEM = 1, 2, 3
# The kernel's tiles vary with the card and the batch: the least of queries, and the ends for keys.
QUERY_TILE, KEY_TILES = 16, (16, 512)

mask_modes = set()  # those that have run


def paged_attention(*arguments):
    q, k, v, q_starts, page_starts, pages, last_lengths, out = arguments[3:11]
    mode, layout, window_left = arguments[12:15]
    assert layout == HND and k.stride() == v.stride() and q.stride(-1) == 1
    assert q.dtype == k.dtype == out.dtype != torch.float32 and q.shape[-1] in (64, 128, 256, 512)
    assert {t.dtype for t in (q_starts, page_starts, pages, last_lengths)} == {torch.int32}
    page_size = k.shape[2]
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
            group = q.shape[1] // k.shape[1]
            visible &= item_mask(row, distance, group, *arguments[19:22], arguments[28])
        out[rows] = functional.scaled_dot_product_attention(
            queries[None], keys[None], values[None], visible, scale=arguments[25], enable_gqa=True
        )[0].transpose(0, 1)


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


def pin_memory(tensor):
    tensor.uploaded = True  # here the copy to the device that follows returns this very tensor
    return tensor


def read_on_device(tensor, dtype):
    """The kernel gets a bare pointer, so nothing moves or converts it."""
    assert tensor.dtype == dtype and tensor.is_contiguous() and getattr(tensor, "uploaded", False)
    return tensor.long()


def fused_add_rmsnorm(x, residual, weight, eps, *_):
    assert x.dim() == 2 and x.dtype == residual.dtype == weight.dtype
    x.copy_(functional.rms_norm(residual.add_(x).float(), weight.shape, weight.float(), eps))


def silu_and_mul(out, gate_up, *_):
    assert gate_up.is_contiguous()
    gate, up = gate_up.float().chunk(2, -1)
    out.copy_(functional.silu(gate) * up)


def rope(q, k, q_out, k_out, table, positions, interleave):
    assert table.dtype == torch.float32 and not interleave and q.shape[-1] in (64, 128, 256, 512)
    cos, sin = table[positions, None].chunk(2, -1)
    for x, out in (q, q_out), (k, k_out):
        first, second = x.float().chunk(2, -1)
        out.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))


class Recorder:
    """Like a graph, a replay gives its result in the same tensor, and spoils those of its pool."""

    replays = 0

    def __init__(self):
        self._results = []

    def capture(self, work):
        result = work()
        self._results.append(result)

        def replay():
            Recorder.replays += 1
            fresh = work().clone()
            for spoilt in self._results:
                spoilt.fill_(torch.nan)
            return result.copy_(fresh)

        return replay


def install(monkeypatch):
    """From now on, engines are built on the FlashInfer back end."""
    kernels = SimpleNamespace(
        plan=lambda *_: [0] * 15,
        paged_run=paged_attention,
        ragged_run=None,
        fused_add_rmsnorm=fused_add_rmsnorm,
        silu_and_mul=silu_and_mul,
        apply_rope_pos_ids_cos_sin_cache=rope,
    )
    spec = mock.Mock(build_and_load=lambda: kernels)
    empty = torch.empty
    patches = {
        "torch.empty": lambda *size, pin_memory=False, **options: empty(*size, **options),
        "torch.Tensor.pin_memory": pin_memory,
        "torch.cuda.Event": mock.MagicMock(),
        "torch.cuda.Stream": mock.MagicMock(),
        "torch.cuda.device": mock.MagicMock(),
        "torch.cuda.current_stream": mock.MagicMock(),
        "torch.cuda.memory_allocated": lambda _: 0,
        "torch.cuda.mem_get_info": lambda _: (1 << 30, 1 << 30),
        "flashinfer.decode.get_compute_capability": lambda _: (9, 0),
        "flashinfer.prefill._gen_batch_prefill_primary_module": lambda *_: spec,
        "flashinfer.prefill._gen_batch_prefill_independent_paged_module": lambda *_: spec,
        "flashinfer.norm.get_norm_module": lambda: kernels,
        "flashinfer.rope.get_rope_module": lambda: kernels,
        "flashinfer.activation.get_act_and_mul_module": lambda _: kernels,
        "workers.assembly.select_backend": _backend,
    }
    for target, value in patches.items():
        monkeypatch.setattr(target, value)
    monkeypatch.setattr(flashinfer_backend, "WORKSPACE_BYTES", 1 << 20)
    monkeypatch.setattr(flashinfer_backend, "BATCH_SIZES", graphs.BATCH_SIZES[:4])
    monkeypatch.setattr(flashinfer_backend, "GraphRecorder", Recorder)
    monkeypatch.setattr(Recorder, "replays", 0)
    mask_modes.clear()
    assert flashinfer.__version__ == "0.7.8", "the patches name its private functions"


def _backend(config, *_):
    return flashinfer_backend.FlashInferBackend(torch.device("cpu"), getattr(torch, config.dtype))
