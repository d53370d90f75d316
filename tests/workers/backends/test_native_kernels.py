"""The C kernels in bfloat16, whichever of them this processor gets, against exact arithmetic."""

import random

import pytest
import torch

from kvtransfer.blocks import blocks_for
from tests.support.chunks import Chunk, batch_of
from workers.backends.attention import AttentionShape, KVStore
from workers.backends.cpu.backend import CpuBackend
from workers.backends.cpu.native.backend import NativeBackend
from workers.backends.cpu.native.linear import TiledLinear
from workers.core.scheduler.tree import Tree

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


@pytest.mark.parametrize("width", [1, 16, 41])
def test_a_gated_layer_is_within_rounding_also_where_its_exponential_overflows(width):
    weight, bias, x = draw(2 * width, 64), draw(2 * width, seed=1), draw(21, 64, seed=2)
    x[0] *= 100
    gate, up = (x.double() @ weight.double().T + bias.double()).chunk(2, dim=1)
    result = NativeBackend(torch.bfloat16, 2, SHAPE, 16).gated_linear(weight, bias)(x)
    exact = torch.nn.functional.silu(gate) * up
    torch.testing.assert_close(result.double(), exact, rtol=4 * BFLOAT16_STEP, atol=0.1)


def test_a_tied_embedding_gives_its_rows_and_its_products():
    weight, backend = draw(70, 34), NativeBackend(torch.bfloat16, 2, SHAPE, 16)
    embedding, tokens = backend.embedding(weight), torch.arange(69, -1, -1)[::3]
    assert torch.equal(embedding.look_up(tokens), weight[tokens])
    assert torch.equal(embedding.as_linear()(weight), backend.linear(weight, None)(weight))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [1, 1024, 2500])
def test_argmax_is_the_first_of_the_greatest(dtype, width):
    logits = draw(2100, width).round().to(dtype)  # more rows than one round of tasks takes
    logits[0], logits[1, :-1], logits[2] = -torch.inf, -torch.inf, torch.nan
    assert torch.equal(NativeBackend(dtype, 2, SHAPE, 16).argmax(logits), logits.argmax(-1))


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
        store = KVStore(layouts, dict.fromkeys(layouts, blocks), size, like)
        sides.append((backend.attention(shape, store), store, backend.dtype))
    for seed in range(6):
        order, start = rng.sample(range(blocks), blocks), 0
        for _, store, _ in sides:
            for pool in store.pools.values():
                pool.fill_(torch.nan)
        while start < 400:
            tokens = rng.choice([1, 1, 2, 5, 31, 32, 33, 65, 129])
            paths = [rng.randint(1, 9) for _ in range(tokens // 9)] if rng.random() < 0.4 else []
            tree = Tree.of_paths(paths) if len(paths) > 1 else None
            end = start + tokens
            qkv, results = 2 * draw(tokens, (heads + 2 * kv_heads) * dim, seed=seed + end), []
            for attention, store, dtype in sides:
                attention.plan(batch_of(store, [Chunk(start, end, order, tree=tree)]))
                results.append([attention.attend(n, qkv.to(dtype)).float() for n in range(3)])
            torch.testing.assert_close(*results, rtol=BFLOAT16_STEP, atol=4 * BFLOAT16_STEP)
            start = end


@pytest.mark.parametrize("tokens", [1, 2])
def test_the_first_keys_of_a_long_context_weigh_as_much_as_the_last(tokens):
    backend, (layout,), end = NativeBackend(torch.bfloat16, 2, SHAPE, 16), SHAPE.pools("m"), 32_768
    store = KVStore((layout,), {layout: end // 16}, 16, torch.empty(0, dtype=torch.bfloat16))
    pool = store.pools[layout].zero_()
    pool[: end // 32, :, :, 1], pool[end // 32 :, :, :, 1] = 1, -1
    attention = backend.attention(SHAPE, store)
    attention.plan(batch_of(store, [Chunk(end - tokens, end, range(end // 16))]))
    assert attention.attend(0, torch.zeros(tokens, 640, dtype=torch.bfloat16)).abs().max() < 1e-4
