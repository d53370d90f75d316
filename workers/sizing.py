"""How many blocks each of a worker's pools gets."""

import psutil

from kvtransfer.layout import Layout, PoolId
from workers.backends.base import Backend
from workers.cache.capacity import DRAFT, TARGET
from workers.cache.geometry import blocks_for
from workers.config import Share, WorkerConfig
from workers.errors import StartupError

MAX_SEQUENCES = 256


def count_blocks(
    config: WorkerConfig, layout: Layout, backend: Backend, share: Share, context: int
) -> dict[PoolId, int]:
    """Unless it is given its own capacity, the draft has as many blocks as the target."""
    size = config.block_size
    target_bytes, draft_bytes = _block_bytes(layout, TARGET), _block_bytes(layout, DRAFT)
    draft = blocks_for(config.draft_kv_cache_tokens or 0, size)
    set_aside, block_bytes = draft * draft_bytes, target_bytes + (0 if draft else draft_bytes)
    _require_free("draft_kv_cache_tokens", config, set_aside, backend)
    if config.kv_cache_tokens is None:
        affordable = (backend.kv_bytes(share.memory) - set_aside) // block_bytes
        if affordable < 1:
            smaller = "draft_kv_cache_tokens" if draft else "model"
            raise StartupError(
                f"no memory is left for KV; use fewer workers or a smaller {smaller}"
            )
        target = min(affordable, MAX_SEQUENCES * blocks_for(context, size))
    else:
        target = blocks_for(config.kv_cache_tokens, size)
        _require_free("kv_cache_tokens", config, target * block_bytes + set_aside, backend)
    blocks = {TARGET: target, DRAFT: draft or target}
    return {pool.id: blocks[pool.id.model] for pool in layout.pools}


def count_host_blocks(config: WorkerConfig, layout: Layout) -> int:
    asked, free = config.host_cache_gib, psutil.virtual_memory().available / 2**30
    block_gib = _block_bytes(layout, TARGET) / 2**30
    if asked > free:
        raise StartupError(f"host_cache_gib is {asked:g}, and the host has {free:.1f} GiB free")
    if 0 < asked < block_gib:
        raise StartupError(f"host_cache_gib is {asked:g}, and one block takes {block_gib:.2g} GiB")
    return int(asked / block_gib)


def _block_bytes(layout: Layout, model: str) -> int:
    """Of one block in each of the model's pools."""
    sizes = layout.token_bytes().items()
    return layout.block_size * sum(size for pool, size in sizes if pool.model == model)


def _require_free(setting: str, config: WorkerConfig, needed: int, backend: Backend) -> None:
    if needed > (free := backend.free_bytes()):
        raise StartupError(
            f"{setting} of {getattr(config, setting)} needs {needed / 2**30:.1f} GiB,"
            f" and the device has {free / 2**30:.1f} GiB free"
        )
