"""Back ends and engines on the GPU, chosen as a worker chooses them."""

import torch

from tests.gpu.device import IS_EMULATED
from tests.gpu.waits import forbid_waits_in_launch
from workers.backends.attention import AttentionShape
from workers.backends.selection import select_backend
from workers.config.settings import RankResources, WorkerConfig

ANY_SHAPE = AttentionShape(heads=2, kv_heads=1, head_dim=64, scale=1.0, windows=(None,))


def cuda_backend(dtype, shape=ANY_SHAPE, max_num_seqs=256):
    config = WorkerConfig(model="unused", device="cuda", dtype=dtype, max_num_seqs=max_num_seqs)
    backend = select_backend(config, RankResources(), shape, torch.float32, fits_float16=True)
    assert ("FlashInfer" in backend.kernels) == (dtype != "float32")
    return backend


def gpu_rig(make_rig, *arguments, **options):
    """On the emulator, no step of any test may wait for the device as it is launched."""
    # Fewer sequences mean fewer graphs to capture, which is most of an emulated engine's start.
    defaults = {"device": "cuda", "max_num_seqs": 32 if IS_EMULATED else None}
    rig = make_rig(*arguments, **defaults | options)
    for engine in rig.engines if IS_EMULATED else ():
        forbid_waits_in_launch(engine)
    return rig
