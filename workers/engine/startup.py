"""Loads a model onto its device, sizes the pools and warms up."""

import logging
from collections import defaultdict
from functools import partial
from hashlib import sha256

import torch
from msgspec.structs import replace

from kvtransfer.layout import Layout, PoolId
from workers.backends.attention import KVStore
from workers.backends.base import Executor, Forward
from workers.backends.collective import SINGLE_RANK_GROUP, join
from workers.backends.row_graphs import RowGraphs
from workers.backends.selection import select_backend
from workers.config.errors import StartupError
from workers.config.settings import SINGLE_RANK, RankInfo, RankResources, WorkerConfig
from workers.engine.disk import disk_batch_blocks
from workers.engine.memory import memory_of
from workers.engine.sizing import Sizer, require_room_for_weights
from workers.models.base import Model, SharedLayers
from workers.models.families.medusa import Medusa
from workers.models.layers.lora import LoraWeights
from workers.models.loading.drafts import DraftSource
from workers.models.loading.sources import Sources
from workers.protocol.capacity import DRAFT, TARGET, Capacity, SpeculativeConfig
from workers.runner.adapters import AdapterRunner
from workers.runner.device_tokens import DeviceTokens
from workers.runner.fused_sampler import sampler_for
from workers.runner.kv_moves import KVMover
from workers.runner.logits import LogitsProcessor
from workers.runner.model_runner import ModelRunner, TargetModel
from workers.runner.parallel.rank import LoadedRank, region_of
from workers.runner.parallel.relay import Relay
from workers.runner.penalties import Penalties
from workers.runner.proposers.draft_runner import DraftContext, DraftRunner
from workers.runner.proposers.selection import draft_runner_for
from workers.runner.warm_up import run_worst_step, warm_up

logger = logging.getLogger(__name__)

WARM_UP_TOKENS = 64
MAX_DRAFTING_SLOTS = 512  # no step of more sequences has room for drafts


@torch.inference_mode()
def load_rank(
    config: WorkerConfig, resources: RankResources, rank_info: RankInfo = SINGLE_RANK
) -> LoadedRank:
    """Every rank of a worker must call it at once. Only the first has the draft, and all of it."""
    loaded = _Loaded(config, resources, rank_info)
    backend, context = loaded.backend, loaded.source.limits.context_tokens
    for notice in config.notices(backend.device.type) if rank_info.rank == 0 else ():
        logger.info(notice)
    batch_tokens = backend.batch_tokens
    sizer = Sizer(
        config,
        loaded.layout,
        context,
        batch_tokens,
        rank_info.tp_size,
        backend.max_num_seqs,
        loaded.source.limits.vocab_size,
    )

    def try_worst_step() -> None:
        runner = loaded.runner(defaultdict(int), Relay(SINGLE_RANK_GROUP))
        for pool in runner.pools.values():
            pool.zero_()
        run_worst_step(runner, batch_tokens, backend.max_num_seqs, context)

    step_bytes = partial(loaded.memory.peak_bytes, try_worst_step)
    blocks = sizer.count_blocks(loaded.memory, loaded.ranks, step_bytes)
    host_blocks = sizer.count_host_blocks(loaded.memory, blocks)
    capacity = Capacity(
        config.block_size,
        blocks,
        dict.fromkeys(loaded.shapes, batch_tokens),
        backend.max_num_seqs,
        host_blocks,
        loaded.speculation,
        sizer.count_host_states(host_blocks, blocks),
        disk_batch_blocks=disk_batch_blocks(config, loaded.layout, blocks),
    )
    if adapters := loaded.adapters:
        capacity = replace(
            capacity,
            adapters=adapters.digests,
            adapter_slots=adapters.slots,
            adapter_bytes=adapters.slot_bytes,
        )
    runner = loaded.runner(capacity.blocks, loaded.relay)
    for pool in runner.pools.values() if config.kv_cache_tokens else ():
        pool.zero_()  # it was asked for, so take the memory now and spare the steps its page faults
    warm_up(runner, min(WARM_UP_TOKENS, context))
    host_pools = {
        id: backend.host_tensor(capacity.host_blocks_of(id), pool[0].nbytes)
        .view(pool.dtype)
        .view(-1, *pool.shape[1:])
        for id, pool in runner.pools.items()
        if capacity.host_blocks and id.model == TARGET
    }
    regions = {
        id: region_of(
            pool, id.spec.rank_offset(config.block_size, rank_info.rank, rank_info.tp_size)
        )
        for id, pool in runner.pools.items()
    }
    return LoadedRank(
        config,
        runner,
        backend,
        loaded.layout,
        capacity,
        loaded.source.limits,
        host_pools,
        loaded.source.folder,
        rank_info,
        loaded.ranks,
        loaded.relay,
        regions,
        has_lazy_pools=backend.device.type == "cpu" and not config.kv_cache_tokens,
    )


class _Loaded:
    """One rank's weights, before it has pools."""

    def __init__(self, config: WorkerConfig, resources: RankResources, rank_info: RankInfo) -> None:
        self._config = config
        sources = Sources(config)
        self.source = source = sources.target
        source.check_tp_size(rank_info.tp_size)
        self.drafts = drafts = None if rank_info.rank else sources.draft
        self.shapes = {TARGET: source.shape}
        if drafts and drafts.shape:
            self.shapes[DRAFT] = drafts.shape
        self.own_shapes = self.shapes | {TARGET: source.shape.part(rank_info.tp_size)}
        own = self.own_shapes[TARGET]
        backend = select_backend(
            config, resources, own, source.stored_dtype, sources.all_fit_float16
        )
        self.backend, self.memory = (
            backend,
            memory_of(config, backend.device, resources.memory, rank_info.tp_size),
        )
        tp_sizes = filter(source.shape.divides, range(rank_info.tp_size, source.shape.heads + 1))

        def weight_bytes(tp_size: int) -> int:
            slots = sources.adapter_slot_bytes(backend.dtype.itemsize)
            return source.weight_bytes(backend, tp_size) + slots

        require_room_for_weights(config, weight_bytes, [*tp_sizes], self.memory)
        self.ranks = join(rank_info, backend.device)
        self.relay = Relay(self.ranks)
        lora = self._lora_weights(sources) if sources.adapters else None
        self._model, identity = source.load(backend, self.ranks, lora)
        self.adapters = AdapterRunner(lora, backend) if lora else None
        embed = self.relay.rows("embed", self._model.embed)
        shared = SharedLayers(embed, self.relay.rows("logits", self._model.logits))
        self.draft, draft_identity = drafts.load(backend, shared) if drafts else (None, {})
        self._identity = identity | draft_identity
        self._is_fp8 = config.kv_cache_dtype != "auto"
        models = {TARGET: self._model, DRAFT: self.draft}
        self._eager_models = {
            name
            for name, model in models.items()
            if isinstance(model, Model) and not model.is_capturable
        }
        can_shift = not self._eager_models and all(
            # With states, the step after drafts must know which were accepted, to run them again.
            not shape.states and backend.can_shift(shape, config.block_size, self._is_fp8)
            for shape in self.own_shapes.values()
        )
        # The ranks must agree, since it decides which graphs they capture together.
        self._can_shift = bool(self.ranks.all_reduce_min(can_shift))
        self.speculation = self._speculation(drafts) if drafts else None

    @property
    def layout(self) -> Layout:
        pools = tuple(pool for name, shape in self.shapes.items() for pool in shape.pools(name))
        dtype = str(self.backend.dtype).removeprefix("torch.")
        return Layout(dtype, self._config.block_size, pools, self._identity, is_fp8=self._is_fp8)

    def runner(self, blocks: dict[PoolId, int], relay: Relay) -> ModelRunner:
        backend, model, limits = self.backend, self._model, self.source.limits
        like = torch.empty(0, model.hidden_size, dtype=backend.dtype, device=backend.device)
        sequences, speculation = min(backend.max_num_seqs, backend.batch_tokens), self.speculation
        rows = (
            min(max(sequences, speculation.most_rows), backend.batch_tokens)
            if speculation
            else sequences
        )
        # A graph could not relay the head or the embedding to other ranks.
        has_graphs = self.ranks.tp_size == 1 and not self._eager_models
        graphs = backend.row_graphs(rows) if has_graphs else RowGraphs(backend.upload)
        most_rows = max(backend.batch_tokens + 1, WARM_UP_TOKENS)  # as the trial steps have
        most_rows = max(most_rows, speculation.most_search_states if speculation else 0)
        tokens = DeviceTokens(backend, graphs, most_rows, speculation.tokens if speculation else 0)
        accepted = tokens.accepted if self._can_shift else None

        def cached(name: str, forward: Forward, input_size: int = 0) -> tuple[KVStore, Executor]:
            shape, pools = self.own_shapes[name], self.shapes[name].pools(name)
            tp_size, context = self.ranks.tp_size if name == TARGET else 1, limits.context_tokens
            store = KVStore(pools, blocks, self._config.block_size, like, self._is_fp8, tp_size)
            if name in self._eager_models:
                return store, backend.eager_executor(forward, shape, store)
            return store, backend.executor(forward, shape, store, context, input_size, accepted)

        penalties = Penalties(backend, graphs, sequences, limits.vocab_size)
        sampler = sampler_for(backend, penalties)
        drafts = DraftRunner()
        if speculation and self.draft:
            context = DraftContext(speculation, backend, graphs, sampler, tokens)
            drafts = draft_runner_for(self.draft, context, partial(cached, DRAFT), like)
        store, execute = cached(TARGET, model.tapped(drafts.taps))
        if self.adapters:
            execute = self.adapters.executor(execute)
        head = relay.rows("logits", model.logits)
        logits = LogitsProcessor(head, like, backend, graphs, sampler, tokens)
        execute = relay.executor(execute, backend, store.pools, tokens.accepted)
        target = TargetModel(logits, model.hidden_size, store, execute)
        mover = KVMover(store.pools, drafts.pools, backend, self.ranks, partial(relay.rows, "move"))
        return ModelRunner(target, drafts, tokens, penalties, mover, backend)

    def _lora_weights(self, sources: Sources) -> LoraWeights:
        """Each rank has read the files for itself, and they may have changed in between."""
        digests = " ".join(adapter.digest for adapter in sources.adapters)
        own = int.from_bytes(sha256(digests.encode()).digest()[:7])
        if self.ranks.all_reduce_min(own) != -self.ranks.all_reduce_min(-own):
            raise StartupError("an adapter's files changed while this worker's ranks read them")
        return LoraWeights(sources.adapters, sources.adapter_slots, self.backend)

    def _speculation(self, drafts: DraftSource) -> SpeculativeConfig:
        backend, draft = self.backend, self.draft
        tokens, branches = drafts.tokens, drafts.branches
        if not all(map(backend.takes_trees, self.own_shapes.values())):
            if (self._config.draft_branches or 1) > 1:
                logger.info("Drafts are chains, since this model's cache cannot take a tree here.")
            branches = 1
        depth = min(tokens, draft.heads) if isinstance(draft, Medusa) else tokens
        is_adaptive, runs_ahead = not self._config.draft_tokens, backend.steps_in_flight > 1
        # A host that waits for every step anyway can stop a chain where the drafter is unsure.
        searches = draft is not None and (branches > 1 or (is_adaptive and not runs_ahead))
        return SpeculativeConfig(
            drafts.kind,
            tokens if branches > 1 else depth,
            depth,
            rows=max(backend.memory_bound_tokens, tokens + 1),
            context_tokens=drafts.context_tokens,
            # A finished sequence keeps its slot for a step.
            slots=min(2 * backend.max_num_seqs, MAX_DRAFTING_SLOTS),
            overlaps=draft is not None and not searches and self._can_shift and runs_ahead,
            branches=branches,
            is_adaptive=is_adaptive,
            searches=searches,
        )
