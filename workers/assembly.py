"""Loads a model onto its device, sizes the pools and warms up."""

from dataclasses import dataclass
from pathlib import Path

import torch

from kvtransfer.layout import Layout, PoolId
from kvtransfer.nixl_transport import Region
from workers.backends.attention import KVStore
from workers.backends.base import Backend, Executor, Forward
from workers.backends.selection import select_backend
from workers.cache.capacity import DRAFT, TARGET, Capacity, Speculation
from workers.config import Share, WorkerConfig
from workers.models.base import Model
from workers.models.drafts import Draft, DraftSource
from workers.models.eagle import Eagle3
from workers.models.loading import ModelSource
from workers.models.medusa import Medusa
from workers.protocol import ModelLimits
from workers.runner import Runner, Target
from workers.sizing import MAX_SEQUENCES, count_blocks, count_host_blocks
from workers.speculation.draft_model import DraftModel
from workers.speculation.eagle import EagleProposer
from workers.speculation.medusa import MedusaProposer
from workers.speculation.proposer import Proposer

WARM_UP_TOKENS = 64


@dataclass(frozen=True)
class Assembly:
    runner: Runner
    backend: Backend
    layout: Layout
    capacity: Capacity
    limits: ModelLimits
    host_pools: dict[PoolId, torch.Tensor]
    folder: Path

    def regions(self) -> dict[PoolId, Region]:
        return {id: region_of(pool) for id, pool in self.runner.pools.items()}


def region_of(pool: torch.Tensor) -> Region:
    return Region(pool.data_ptr(), len(pool), pool[0].nbytes, pool.device.index)


def cuda_major(device: torch.device) -> int:
    """NIXL has a build for each CUDA. The one for 12 serves host memory too."""
    return int(str(torch.version.cuda).partition(".")[0]) if device.type == "cuda" else 12


@torch.inference_mode()
def assemble(config: WorkerConfig, share: Share) -> Assembly:
    source = ModelSource(config)
    drafts = DraftSource(config, source) if config.draft_model else None
    backend = select_backend(config, share, source.shape, source.stored_dtype)
    model, identity = source.load(backend)
    draft, draft_identity = drafts.load(backend, model.embed) if drafts else (None, {})
    shapes = {TARGET: source.shape} | ({DRAFT: drafts.shape} if drafts and drafts.shape else {})
    pools = tuple(pool for name, shape in shapes.items() for pool in shape.pools(name))
    dtype = str(backend.dtype).removeprefix("torch.")
    is_fp8 = config.kv_cache_dtype != "auto"
    layout = Layout(dtype, config.block_size, pools, identity | draft_identity, is_fp8=is_fp8)
    context = source.limits.context_tokens

    capacity = Capacity(
        config.block_size,
        count_blocks(config, layout, backend, share, context),
        dict.fromkeys(shapes, config.max_batch_tokens or backend.default_batch_tokens),
        MAX_SEQUENCES,
        count_host_blocks(config, layout),
        _speculation(drafts, draft, backend) if drafts else None,
    )
    like = torch.empty(
        0, dtype=torch.float8_e4m3fn if is_fp8 else backend.dtype, device=backend.device
    )

    def cached(name: str, forward: Forward, width: int = 0) -> tuple[KVStore, Executor]:
        store = KVStore(shapes[name].pools(name), capacity.blocks, config.block_size, like)
        return store, backend.executor(forward, shapes[name], store, context, width)

    match draft:
        case Model():
            proposer: Proposer = DraftModel(backend, draft, *cached(DRAFT, draft.forward))
        case Eagle3() if drafts:
            own = cached(DRAFT, draft.forward, draft.width)
            proposer = EagleProposer(backend, draft, *own, drafts.tokens)
        case Medusa():
            proposer = MedusaProposer(backend, draft, model.width)
        case _:
            proposer = Proposer(backend)
    target = Target(model, *cached(TARGET, model.tapped(proposer.taps)), source.limits.vocab_size)
    runner = Runner(target, proposer, backend)
    for pool in runner.pools.values() if config.kv_cache_tokens else ():
        pool.zero_()  # it was asked for, so take the memory now and spare the steps its page faults
    runner.warm_up(min(WARM_UP_TOKENS, context))
    host_pools = {
        id: backend.host_tensor(capacity.host_blocks, pool[0].nbytes)
        .view(pool.dtype)
        .view(-1, *pool.shape[1:])
        for id, pool in target.store.pools.items()
        if capacity.host_blocks
    }
    return Assembly(runner, backend, layout, capacity, source.limits, host_pools, source.folder)


def _speculation(drafts: DraftSource, draft: Draft | None, backend: Backend) -> Speculation:
    tokens = min(drafts.tokens, draft.heads) if isinstance(draft, Medusa) else drafts.tokens
    return Speculation(
        drafts.kind, tokens, max(backend.cheap_rows, tokens + 1), drafts.context_tokens
    )
