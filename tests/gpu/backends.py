"""A CUDA back end, chosen as a worker chooses it."""

import torch

from workers.backends.attention import AttentionShape
from workers.backends.selection import select_backend
from workers.config import Share, WorkerConfig

ANY_SHAPE = AttentionShape(heads=2, kv_heads=1, head_dim=64, scale=1.0, windows=(None,))


def cuda_backend(dtype, shape=ANY_SHAPE):
    config = WorkerConfig(model="unused", device="cuda", dtype=dtype)
    backend = select_backend(config, Share(), shape, torch.float32, fits_float16=True)
    assert ("FlashInfer" in backend.kernels) == (dtype != "float32")
    return backend
