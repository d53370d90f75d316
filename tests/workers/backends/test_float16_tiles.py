"""Float32 layers on 16-bit tiles, which a processor with AVX-512 is here made to use too."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.comparisons import compare
from tests.support.models import llama, save_model
from tests.support.rig import Rig
from tests.workers.backends.test_native_kernels import SHAPE, draw
from tests.workers.backends.test_native_replay import executor_of, read_rows
from workers.backends.base import Backend
from workers.backends.cpu.native.backend import NativeBackend
from workers.backends.cpu.native.linear import TiledLinear

pytestmark = pytest.mark.skipif(
    "AVX" not in torch.backends.cpu.get_cpu_capability(), reason="they need AVX2"
)


@pytest.fixture(autouse=True)
def without_avx512(monkeypatch):
    monkeypatch.setenv("CC", "cc -mno-avx512f")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    save_model(llama(), folder := tmp_path_factory.mktemp("llama"), torch.bfloat16)
    return str(folder)


def backend(threads=2):
    return NativeBackend(torch.float32, threads, SHAPE, 16)


def weights(*shape):
    return draw(*shape).half().float()


def inputs(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("width", "depth"), [(1, 1), (33, 200), (64, 96), (260, 7)])
def test_a_linear_layer_is_the_exact_product(threads, width, depth):
    weight = weights(width, depth)
    for bias in None, inputs(width):
        layer = backend(threads).linear(weight, bias)
        assert isinstance(layer, TiledLinear)
        for rows in *range(8), 25, 192, 193, 400:
            x = inputs(rows, 2 * depth, seed=rows)[:, :depth]
            exact = x.double() @ weight.double().T + (0 if bias is None else bias.double())
            torch.testing.assert_close(layer(x).double(), exact, rtol=1e-5, atol=5e-5)


@pytest.mark.parametrize("width", [1, 16, 41])
def test_a_gated_layer_is_exact_also_where_its_exponential_overflows(width):
    weight, bias, x = weights(2 * width, 64), inputs(2 * width), inputs(21, 64, seed=2)
    x[0] *= 100
    gate, up = (x.double() @ weight.double().T + bias.double()).chunk(2, dim=1)
    result, exact = backend().gated_linear(weight, bias)(x), torch.nn.functional.silu(gate) * up
    torch.testing.assert_close(result.double(), exact, rtol=1e-4, atol=2e-4)


def test_a_tied_embedding_gives_its_rows_and_its_products():
    weight, tokens = weights(70, 35), torch.arange(69, -1, -1)[::3]
    embedding = backend().embedding(weight)
    assert isinstance(embedding.as_linear(), TiledLinear)
    assert torch.equal(embedding.look_up(tokens), weight[tokens])
    torch.testing.assert_close(embedding.as_linear()(weight), weight @ weight.T)


def test_a_row_has_the_same_bits_in_any_batch():
    layer, x = backend().linear(weights(100, 576), None), inputs(300, 576)
    assert torch.equal(layer(x), torch.cat([layer(row[None]) for row in x]))


def test_threads_that_keep_losing_their_core_change_no_bit():
    weight, x = weights(1024, 2048), inputs(400, 2048)

    def on_one_core():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # its OpenMP team inherits this
        layer = backend(threads=5).linear(weight, None)
        return [layer(x) for _ in range(10)]

    with ThreadPoolExecutor(1) as thread:
        results = thread.submit(on_one_core).result()
    alone = backend(threads=1).linear(weight, None)(x)
    assert all(torch.equal(result, alone) for result in results)


@pytest.mark.parametrize("value", [1e5, 1 + 2**-20])
def test_weights_that_float16_would_change_are_not_tiled(value):
    weight = torch.full((2, 2), value)
    assert backend().linear(weight, None)(torch.eye(2)).unique().item() == value
    assert backend().embedding(weight).look_up(torch.tensor([1])).unique().item() == value


def test_a_pass_is_recorded_and_gives_the_same_bits(checkpoint):
    _, *eager = executor_of(checkpoint, 2, Backend.executor, dtype=torch.float32)
    native, *recorded = executor_of(checkpoint, 2, dtype=torch.float32)
    for seed in range(4):
        sizes = 1, 1, 7, 16
        assert torch.equal(read_rows(*recorded, seed, sizes), read_rows(*eager, seed, sizes))
    assert native.layers_run == 0


@pytest.mark.parametrize("drafts", [False, True])
def test_a_16_bit_checkpoint_matches_transformers_through_the_split(checkpoint, drafts):
    rig = Rig(checkpoint, draft_model=checkpoint if drafts else None)
    assert "float32 on 16-bit tiles" in rig.d.info.kernels
    compare(rig)
    rig.close()
