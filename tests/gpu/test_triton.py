"""The Triton kernels, against their PyTorch references."""

from functools import partial

import pytest
import torch

from tests.gpu.device import IS_EMULATED
from tests.support.model_paths import check_experts
from workers.backends import fp8
from workers.backends.cuda.backend import CudaBackend
from workers.runner.fused_sampler import FusedSampler, sampler_for
from workers.runner.sampler_check import mismatched_rows

SIZES = [(60, 20), (60, 1003), (12, 9000)] if IS_EMULATED else [(2000, 1003), (256, 128_256)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rows", "vocab_size"), SIZES)
@torch.inference_mode()
def test_every_mix_of_options_gives_the_references_tokens(dtype, rows, vocab_size):
    backend = CudaBackend(torch.device("cuda", 0), dtype)
    new_sampler = partial(FusedSampler, backend, kernel=backend.fused_sample())
    assert mismatched_rows(backend, new_sampler, rows, vocab_size, seed=dtype.itemsize + rows) == 0


def test_a_worker_chooses_the_fused_sampler(caplog):
    backend = CudaBackend(torch.device("cuda", 0), torch.bfloat16)
    assert isinstance(sampler_for(backend, 4, 1003), FusedSampler), caplog.text


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_worker_quantizes_with_one_kernel_where_it_multiplies_in_fp8(dtype, caplog):
    backend = CudaBackend(torch.device("cuda", 0), dtype)
    assert (backend.fp8_quantize is not fp8.quantize) == backend.has_fp8_linear, caplog.text


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_experts_product_is_right_also_where_the_card_has_its_own(dtype):
    backend = CudaBackend(torch.device("cuda", 0), dtype)
    backend._groups_on_device, backend._groups_in_triton = False, True
    assert not backend.triton_problems()
    check_experts(backend)
