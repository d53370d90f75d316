"""The short way through a step must decide just what the general way would."""

import random
from collections import deque

import pytest
from msgspec.structs import astuple, replace

from kvtransfer.cache_specs import attention_spec
from kvtransfer.layout import Layout, PoolId
from kvtransfer.messages import Address, Process
from kvtransfer.prompt import Prompt
from workers.core.scheduler.draft_scheduler import DraftScheduler
from workers.core.scheduler.step import SampleResult
from workers.core.worker import Environment, WorkerCore
from workers.protocol.capacity import TARGET, Capacity
from workers.protocol.messages import Abort, Generate
from workers.protocol.requests import Request, Sample, SamplingParams

INGRESS = Address("ingress", "", b"")
POOLS = PoolId(TARGET, attention_spec(None)), PoolId(TARGET, attention_spec(7))
LAYOUT = Layout("float32", 4, POOLS, {})


def decisions(depth, blocks, sequences):
    """Each step's chunks and outputs, and the last status."""
    capacity = Capacity(4, dict.fromkeys(POOLS, blocks), {TARGET: 16}, sequences)
    core = WorkerCore("d", LAYOUT, capacity, Environment(b"", Process("a", 1), lambda _: False))
    rng, in_flight, steps = random.Random(0), deque(), []
    for seed in range(12):
        prompt, n = rng.choices(range(99), k=rng.randint(1, 12)), rng.randint(1, 3)
        sampling = SamplingParams(seed=seed, presence_penalty=seed % 3 == 0)
        request = Request(
            str(seed), Prompt(prompt), rng.randint(2, 30), sampling, n, 3, frozenset([0])
        )
        core.on_message(INGRESS, Generate(request, {choice: [] for choice in range(n)}))
    while (step := core.scheduler.schedule()) or in_flight:
        if step:
            in_flight.append(step[TARGET])
        if not step or len(in_flight) == depth:
            chunks = in_flight.popleft()
            core.on_step([drawn(chunk.reading) for chunk in chunks if chunk.reading], 0.01)
            outputs = [o for _, report in core.take_outbox().messages for o in report.outputs]
            steps.append((sorted(map(described, chunks)), sorted(map(repr, outputs))))
            core.on_message(INGRESS, Abort(str(len(steps) // 6), choice=1))
    core.take_outbox()
    status = core.status()
    assert not status.sequences and not any(pool.held for pool in status.pools)
    counts = status.generated_tokens, status.prefilled_tokens, status.preemptions
    return (steps, counts), core.scheduler.streamed_tokens


def drawn(draw):
    return SampleResult([Sample(hash((draw.params.seed, draw.choice, draw.position)) % 37)])


def described(chunk):
    """Without the ids of blocks and slots, which depend on the order within a step."""
    pages = [(first, len(blocks)) for first, blocks in chunk.pages.values()]
    draw = chunk.reading and replace(chunk.reading, slot=0, history=[*chunk.reading.history])
    return repr((chunk.start, chunk.end, chunk.tokens, pages, draw and astuple(draw)))


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(
    ("blocks", "sequences"), [(400, 256), (400, 4), (30, 256)], ids=["roomy", "crowded", "full"]
)
def test_streams_change_no_decision(monkeypatch, depth, blocks, sequences):
    short, streamed_tokens = decisions(depth, blocks, sequences)
    monkeypatch.setattr(DraftScheduler, "is_active", True)
    assert streamed_tokens and decisions(depth, blocks, sequences) == (short, 0)
