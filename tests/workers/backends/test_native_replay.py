"""A recorded forward pass gives the very bits of one that is called kernel by kernel."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.chunks import Chunk, batch_of
from tests.support.models import prompt_of
from workers.backends.attention import KVStore
from workers.backends.base import Backend
from workers.backends.cpu.native.backend import NativeBackend
from workers.config.settings import WorkerConfig
from workers.models.loading.model_source import ModelSource

BLOCK, BLOCKS, SEQUENCES = 16, 32, 8


def executor_of(folder, threads, build=NativeBackend.executor, taps=(), dtype=torch.bfloat16):
    source = ModelSource(WorkerConfig(model=folder))
    backend = NativeBackend(dtype, threads, source.shape, BLOCK)
    (layout,) = source.shape.pools("target")
    like = torch.empty(0, dtype=dtype)
    store = KVStore((layout,), {layout: SEQUENCES * BLOCKS}, BLOCK, like)
    forward = source.load(backend)[0].tapped(taps)
    return backend, store, build(backend, forward, source.shape, store, BLOCK * BLOCKS)


def chunk_of(sequence, start, end, unread=0):
    return Chunk(start, end, range(sequence * BLOCKS, (sequence + 1) * BLOCKS), unread=unread)


def read_rows(store, execute, seed, sizes=(1, 1, 7, 40, 100)):
    """The states that are read, over steps of mixed chunks."""
    rng, ends, states = random.Random(seed), [0] * SEQUENCES, []
    for _ in range(5):
        chunks, is_read = [], []
        for sequence, start in enumerate(ends):
            tokens = rng.choice(sizes)
            ends[sequence] += tokens
            unread = rng.choice([0, tokens - 1, tokens])
            chunks.append(chunk_of(sequence, start, start + tokens, unread))
            is_read += [row >= unread for row in range(tokens)]
        states.append(
            execute(batch_of(store, chunks), torch.tensor(prompt_of(len(is_read), seed)))[is_read]
        )
    return torch.cat(states)


@pytest.mark.parametrize("taps", [(), (1,)])
@pytest.mark.parametrize("model", ["llama", "llama3", "llama-odd-heads"])
def test_a_replay_gives_the_same_bits_and_shows_progress(tiny, model, taps):
    _, *eager = executor_of(tiny(model), 2, Backend.executor, taps)
    backend, *recorded = executor_of(tiny(model), 2, taps=taps)
    for seed in range(4):
        before = backend.progress
        assert torch.equal(read_rows(*recorded, seed), read_rows(*eager, seed))
        assert backend.progress > before


@pytest.fixture
def tiled(tiny):
    backend, *executor = executor_of(tiny("llama3"), 1)
    if "tiles" not in backend.kernels:
        pytest.skip("it is for AVX-512 with bfloat16 and no AMX")
    return backend, *executor


def test_llama_runs_with_no_python_between_its_layers(tiled):
    backend, *executor = tiled
    read_rows(*executor, 0)
    assert backend.layers_run == 0


def test_threads_that_keep_losing_their_core_change_no_bit(tiny, tiled):
    def long_steps(store, execute):
        """Each outlasts a time slice, so that threads are stopped in the middle of tasks."""
        chunks = [chunk_of(sequence, 0, BLOCK * BLOCKS) for sequence in range(SEQUENCES)]
        steps = (prompt_of(SEQUENCES * BLOCK * BLOCKS, seed) for seed in range(15))
        return [execute(batch_of(store, chunks), torch.tensor(tokens)).clone() for tokens in steps]

    def on_one_core():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # its OpenMP team inherits this
        return long_steps(*executor_of(tiny("llama3"), 5)[1:])

    with ThreadPoolExecutor(1) as thread:
        results = thread.submit(on_one_core).result()
    torch.set_num_threads(1)
    assert all(map(torch.equal, results, long_steps(*tiled[1:])))
