"""The C kernels in bfloat16, whichever of them this processor gets, against exact arithmetic."""

import random
from array import array

import pytest
import torch

from workers.backends.attention import AttentionShape, KVStore
from workers.backends.cpu import CpuBackend
from workers.backends.native.backend import NativeBackend
from workers.backends.native.linear import TiledLinear
from workers.cache.geometry import blocks_for, first_visible_block
from workers.cache.table import Pages
from workers.scheduling.step import Chunk
from workers.scheduling.tree import Tree

BFLOAT16_STEP = 2**-7
SHAPE = AttentionShape(heads=6, kv_heads=2, head_dim=64, scale=0.125, windows=(None,))


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("width", "depth"), [(1, 2), (33, 200), (64, 96), (260, 7)])
def test_a_linear_layer_is_the_exact_product_rounded(threads, width, depth):
    backend = NativeBackend(torch.bfloat16, threads, SHAPE, 16)
    weight, bias = draw(width, depth), draw(width, seed=1)
    for own_bias in None, bias:
        layer = backend.linear(weight, own_bias)
        for rows in *range(1, 15), 25, 193, 400:
            x = draw(rows, 2 * depth, seed=rows)[:, :depth]
            exact = x.double() @ weight.double().T + (0 if own_bias is None else bias.double())
            torch.testing.assert_close(layer(x).double(), exact, rtol=BFLOAT16_STEP, atol=1e-4)


def test_a_tiled_layer_gives_a_row_the_same_bits_in_any_batch():
    layer = NativeBackend(torch.bfloat16, 2, SHAPE, 16).linear(draw(100, 576), None)
    if not isinstance(layer, TiledLinear):
        pytest.skip("it is for AVX-512 with bfloat16 and no AMX")
    x = draw(300, 576, seed=1)
    assert torch.equal(layer(x), torch.cat([layer(row[None]) for row in x]))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "size"), [(6, 2, 64, 16), (2, 2, 128, 5), (14, 1, 32, 64)]
)
def test_attention_on_both_sides_of_every_tile_and_window(heads, kv_heads, dim, size):
    shape, rng = AttentionShape(heads, kv_heads, dim, dim**-0.5, (None, 1, 150)), random.Random(0)
    blocks = blocks_for(600, size)
    sides = []
    for backend in NativeBackend(torch.bfloat16, 2, shape, size), CpuBackend(torch.float32, 2):
        layouts, like = shape.pools("model"), torch.empty(0, dtype=backend.dtype)
        store = KVStore(layouts, {pool.id: blocks for pool in layouts}, size, like)
        sides.append((backend.attention(shape, store), store, backend.dtype))
    for seed in range(6):
        order, start = array("i", rng.sample(range(blocks), blocks)), 0
        for _, store, _ in sides:
            for pool in store.pools.values():
                pool.fill_(torch.nan)
        while start < 400:
            tokens = rng.choice([1, 1, 2, 5, 31, 32, 33, 65, 129])
            paths = [rng.randint(1, 9) for _ in range(tokens // 9)] if rng.random() < 0.4 else []
            tree = Tree.of_paths(paths) if len(paths) > 1 else None
            end, pages = start + tokens, {}
            for pool in store.pools:
                first = first_visible_block(start, pool.window, size)
                pages[pool] = Pages(first, order[first : blocks_for(end, size)])
            qkv, results = 2 * draw(tokens, (heads + 2 * kv_heads) * dim, seed=seed + end), []
            for attention, _, dtype in sides:
                attention.plan([Chunk(start, end, [], pages, tree=tree)])
                results.append([attention.attend(n, qkv.to(dtype)).float() for n in range(3)])
            torch.testing.assert_close(*results, rtol=BFLOAT16_STEP, atol=4 * BFLOAT16_STEP)
            start = end
