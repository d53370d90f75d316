"""Choosing the back end for a device, a dtype and a model."""

import importlib.util
import os

import torch

from workers.backends.attention import AttentionShape
from workers.backends.base import Backend
from workers.backends.cpu import CpuBackend
from workers.backends.cuda import CudaBackend
from workers.config import Share, WorkerConfig
from workers.errors import StartupError

FLASHINFER_HEAD_DIMS = (64, 128, 256)


def select_backend(
    config: WorkerConfig, share: Share, shape: AttentionShape, stored_dtype: torch.dtype
) -> Backend:
    dtype = None if config.dtype == "auto" else getattr(torch, config.dtype)
    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        return CpuBackend(dtype, share.threads)
    if not torch.cuda.is_available():
        raise StartupError("device is cuda, but PyTorch sees no GPU; try --device cpu")
    torch.set_num_threads(share.threads)
    if dtype is None:
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = torch.bfloat16 if has_bfloat16 and stored_dtype != torch.float16 else torch.float16
    device = torch.device("cuda", torch.cuda.current_device())
    if dtype == torch.float32 or shape.head_dim not in FLASHINFER_HEAD_DIMS:
        return CudaBackend(device, dtype)
    if importlib.util.find_spec("flashinfer") is None:
        raise StartupError("FlashInfer is not installed; install Baton with its cuda extra")
    os.environ.setdefault("FLASHINFER_USE_CUDA_NORM", "1")  # read on import
    from workers.backends.flashinfer_backend import FlashInferBackend

    return FlashInferBackend(device, dtype)
