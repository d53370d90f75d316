"""A model's logits over one prompt, from each of its ranks, with no engine."""

from array import array
from typing import NamedTuple

import torch

from tests.support.ranks import on_ranks
from workers.backends.attention import KVStore
from workers.backends.cpu import CpuBackend
from workers.cache.geometry import blocks_for
from workers.cache.table import Pages
from workers.config import WorkerConfig
from workers.models.loading import ModelSource
from workers.scheduling.step import Chunk

BLOCK = 16


class Result(NamedTuple):
    logprobs: torch.Tensor
    identity: dict[str, str]


def plain_backend(shape):
    return CpuBackend(torch.float32, 1)


def run_prompt(folder, prompt, width=1, make_backend=plain_backend, **settings):
    source = ModelSource(WorkerConfig(model=str(folder), **settings))
    shape, blocks = source.shape.part(width), blocks_for(len(prompt), BLOCK)
    pools = shape.pools("target")
    backends = [make_backend(shape) for _ in range(width)]

    def run(ranks):
        backend = backends[ranks.rank]
        model, identity = source.load(backend, ranks)
        like = torch.empty(0, dtype=backend.dtype, device=backend.device)
        store = KVStore(pools, {pool.id: blocks for pool in pools}, BLOCK, like)
        pages = {pool.id: Pages(0, array("i", range(blocks))) for pool in pools}
        execute = backend.executor(model.forward, shape, store, len(prompt))
        tokens = torch.tensor(prompt, device=backend.device)
        hidden = execute([Chunk(0, len(prompt), prompt, pages)], tokens)
        return Result(model.logits(hidden).float().log_softmax(-1).cpu(), identity)

    return on_ranks(width, run)
