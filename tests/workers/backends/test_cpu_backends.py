import pytest
import torch

from tests.support.comparisons import compare
from tests.support.models import llama, prompt_of, save_model
from tests.support.rig import Rig
from workers.backends.cpu import backend as cpu


@pytest.fixture(params=["native", "PyTorch"])
def kernels(request, monkeypatch):
    if request.param == "PyTorch":
        monkeypatch.setenv("CC", "no-such-compiler")
    return request.param


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("model", ["neo-24", "llama", "llama3", "llama-odd-heads"])
def test_matches_transformers(make_rig, kernels, model, dtype):
    rig = make_rig(model, dtype=dtype)
    assert f"{kernels} attention" in rig.d.info.kernels
    compare(rig)


def test_float16(make_rig):
    compare(make_rig("llama3", dtype="float16"))


@pytest.mark.parametrize(("block_size", "chunk"), [(1, 7), (5, 3), (64, 512)])
def test_other_block_and_chunk_sizes(make_rig, kernels, block_size, chunk):
    compare(make_rig(block_size=block_size, max_batch_tokens=chunk))


def test_a_sharded_16_bit_checkpoint_is_exact_in_float32(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "cc -U__F16C__")  # or this processor might get tiles
    save_model(llama(), tmp_path, torch.bfloat16, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    rig = Rig(str(tmp_path))
    assert ("FBGEMM" in rig.d.info.kernels) == cpu._has_fbgemm()
    compare(rig)
    rig.close()


@pytest.mark.parametrize("weight", [1e5, 1 + 2**-20])
def test_weights_that_float16_would_change_stay_in_float32(weight):
    linear = cpu.CpuBackend(torch.float32, threads=1).linear(torch.full((1, 1), weight), None)
    assert linear(torch.ones(1, 1)).item() == weight


def test_nan_left_in_a_block_reaches_no_later_request(make_rig, kernels, monkeypatch):
    monkeypatch.setattr("tests.support.rig.POISON", float("nan"))
    rig = make_rig()
    rig.assert_same(*(rig.submit(prompt_of(n), 20, split=n % 2) for n in (1, 2, 17, 30, 44, 61)))


def test_a_long_chunk_attends_in_pieces(make_rig, kernels, monkeypatch):
    monkeypatch.setattr("workers.backends.torch.attention.MAX_SCORES", 400)
    compare(make_rig(max_batch_tokens=512))
