"""What the back end asks of CUDA itself: copies, page-locked memory, graphs and FP8 products."""

from unittest import mock

import numpy as np
import pytest
import torch

from tests.gpu.backends import cuda_backend
from tests.gpu.waits import no_waits
from tests.support.model_paths import check_fp8_linear
from workers.backends.cuda import backend as cuda
from workers.backends.cuda.backend import CudaBackend
from workers.backends.cuda.graphs import GraphRecorder
from workers.backends.cuda.pinned_buffers import PinnedBuffers
from workers.backends.multi_arange import multi_arange


def test_copies_do_not_wait_and_have_the_values_of_their_launch():
    backend, values = cuda_backend("float32"), np.arange(100)
    backend.download([backend.upload(values) + 1])()  # which loads the kernels
    with no_waits():
        on_device = backend.upload(values)
        values[:] = 0
        first = backend.download([on_device + 1])
        second = backend.download([on_device.add_(2)])
    assert first()[0].tolist() == [*range(1, 101)] and second()[0].tolist() == [*range(2, 102)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_blocks_are_copied_in_pieces_without_a_wait(monkeypatch, dtype):
    monkeypatch.setattr(cuda, "MAX_COPY_BYTES", 64)
    backend, blocks = cuda_backend("float32"), torch.arange(12.0).repeat(16, 1).T.contiguous()
    pool, pairs = blocks.to(dtype).to(backend.device), np.array([[0, 0, 3, 5, 7], [1, 2, 4, 11, 6]])
    backend.copy_blocks({"pool": pool.clone()}, {"pool": pairs})  # which loads the kernels
    with no_waits():
        backend.copy_blocks({"pool": pool}, {"pool": pairs})
    assert torch.equal(pool.cpu().float(), blocks[[0, 0, 0, 3, 3, 5, 7, 7, 8, 9, 10, 5]])


@torch.inference_mode()
def test_host_memory_is_page_locked_until_its_last_view_is_gone(monkeypatch):
    runtime = mock.Mock(wraps=torch.cuda.cudart())
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    view = cuda_backend("float32").host_tensor(8, 4096).view(torch.float32)
    address = view.data_ptr()
    assert view.is_pinned(), "the host tier is not page-locked"
    del view
    runtime.cudaHostUnregister.assert_called_once_with(address)


def test_a_pinned_buffer_is_reused_only_after_its_copy():
    buffers, copies, addresses = PinnedBuffers(), [], set()
    with no_waits():
        for value in range(5):
            with buffers.borrow(64) as buffer:
                copies.append(buffer.fill_(value).to("cuda", non_blocking=True))
                addresses.add(buffer.data_ptr())
    assert [copy.tolist() for copy in copies] == [[value] * 64 for value in range(5)]
    torch.cuda.synchronize()
    with buffers.borrow(64) as buffer:
        assert buffer.data_ptr() in addresses


def test_graphs_that_share_memory_each_read_their_inputs_as_they_are_at_the_replay():
    recorder, x = GraphRecorder(), torch.ones(4, device="cuda")
    double, square = recorder.capture(lambda: x + x + 0), recorder.capture(lambda: x * x + 0)
    x.fill_(3)
    assert double().tolist() == [6] * 4 and square().tolist() == [9] * 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("is_static", [True, False])
def test_a_scaled_product(is_static, dtype):
    backend = CudaBackend(torch.device("cuda", 0), dtype)
    if not backend.has_fp8_linear:
        pytest.skip("needs compute capability 8.9")
    check_fp8_linear(backend, is_static)


def test_multi_arange_does_not_sync_when_given_the_length():
    starts, ends, steps = torch.tensor([[0, 5, 9], [3, 5, 4], [1, 1, -2]], device="cuda")
    with no_waits():
        stepped, plain = multi_arange(starts, ends, steps, 6), multi_arange(starts, ends, None, 3)
    assert stepped.is_cuda and stepped.tolist() == [0, 1, 2, 9, 7, 5]
    assert plain.tolist() == [0, 1, 2]
