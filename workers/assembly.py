"""Loads a model onto its device, sizes the pools and warms up."""

from dataclasses import dataclass

import psutil
import torch

from kvtransfer.layout import Layout, PoolId
from kvtransfer.nixl_transport import Region
from workers.backends.attention import KVStore
from workers.backends.base import Backend
from workers.backends.selection import select_backend
from workers.cache.capacity import TARGET, Capacity
from workers.cache.geometry import blocks_for
from workers.config import Share, WorkerConfig
from workers.errors import StartupError
from workers.models.loading import ModelSource
from workers.protocol import ModelLimits
from workers.runner import Runner

MAX_SEQUENCES = 256
WARM_UP_TOKENS = 64


@dataclass(frozen=True)
class Assembly:
    runner: Runner
    backend: Backend
    layout: Layout
    capacity: Capacity
    limits: ModelLimits
    host_pools: dict[PoolId, torch.Tensor]

    def regions(self) -> dict[PoolId, Region]:
        return {id: region_of(pool) for id, pool in self.runner.store.pools.items()}


def region_of(pool: torch.Tensor) -> Region:
    return Region(pool.data_ptr(), len(pool), pool[0].nbytes, pool.device.index)


def cuda_major(device: torch.device) -> int:
    """NIXL has a build for each CUDA. The one for 12 serves host memory too."""
    return int(str(torch.version.cuda).partition(".")[0]) if device.type == "cuda" else 12


@torch.inference_mode()
def assemble(config: WorkerConfig, share: Share) -> Assembly:
    source = ModelSource(config)
    backend = select_backend(config, share, source.shape, source.stored_dtype)
    model, identity = source.load(backend)
    dtype = str(backend.dtype).removeprefix("torch.")
    layout = Layout(dtype, config.block_size, source.shape.pools(TARGET), identity)
    context = source.limits.context_tokens

    blocks = _count_blocks(config, layout, backend, share, context)
    batch_tokens = config.max_batch_tokens or backend.default_batch_tokens
    capacity = Capacity(
        config.block_size,
        {pool.id: blocks for pool in layout.pools},
        {TARGET: batch_tokens},
        MAX_SEQUENCES,
        _count_host_blocks(config, layout),
    )
    like = torch.empty(0, dtype=backend.dtype, device=backend.device)
    store = KVStore(layout.pools, capacity.blocks, config.block_size, like)
    execute = backend.executor(model.forward, source.shape, store, context)
    runner = Runner(model, execute, store, backend, source.limits.vocab_size)
    runner.warm_up(min(WARM_UP_TOKENS, context))
    host_pools = {
        id: backend.host_tensor(capacity.host_blocks, *pool.shape[1:])
        for id, pool in store.pools.items()
        if capacity.host_blocks
    }
    return Assembly(runner, backend, layout, capacity, source.limits, host_pools)


def _count_host_blocks(config: WorkerConfig, layout: Layout) -> int:
    asked, free = config.host_cache_gib, psutil.virtual_memory().available / 2**30
    block_gib = config.block_size * sum(layout.token_bytes().values()) / 2**30
    if asked > free:
        raise StartupError(f"host_cache_gib is {asked:g}, and the host has {free:.1f} GiB free")
    if 0 < asked < block_gib:
        raise StartupError(f"host_cache_gib is {asked:g}, and one block takes {block_gib:.2g} GiB")
    return int(asked / block_gib)


def _count_blocks(
    config: WorkerConfig, layout: Layout, backend: Backend, share: Share, context: int
) -> int:
    size = config.block_size
    block_bytes = size * sum(layout.token_bytes().values())
    if config.kv_cache_tokens is None:
        affordable = backend.kv_bytes(share.memory) // block_bytes
        if affordable < 1:
            raise StartupError("no memory is left for KV; use fewer workers or a smaller model")
        return min(affordable, MAX_SEQUENCES * blocks_for(context, size))
    blocks = blocks_for(config.kv_cache_tokens, size)
    if blocks * block_bytes > backend.free_bytes():
        raise StartupError(
            f"kv_cache_tokens of {config.kv_cache_tokens} needs {blocks * block_bytes / 2**30:.1f}"
            f" GiB, and the device has {backend.free_bytes() / 2**30:.1f} GiB free"
        )
    return blocks
