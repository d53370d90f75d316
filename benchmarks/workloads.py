"""The standard workloads: random token ids, streamed, and past any end of text."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from statistics import median

from cluster.cli.bench.arrivals import at_concurrency
from cluster.cli.bench.outcome import BenchRequest, BenchResult
from cluster.cli.bench.prompts import Prompts
from cluster.cli.bench.report import Figures, summarize
from cluster.cli.bench.settings import VOCAB_SIZE

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Stream = Callable[[BenchRequest], Awaitable[BenchResult]]


@dataclass(frozen=True)
class Workload:
    concurrency: int
    requests: int
    shared_tokens: int
    own_tokens: int
    output_tokens: int
    sampling: Mapping[str, float] = field(default_factory=dict)  # body fields; none is greedy

    async def run(self, stream: Stream, vocab_size: int = VOCAB_SIZE) -> Figures:
        """With fresh prompts each time, or it would measure the prefix cache.

        Its rate is the output tokens over the whole run, so callers run `WARM_UP` first.
        """
        prompts = Prompts(secrets.randbits(64), vocab_size=vocab_size)
        calls = [
            BenchRequest(
                prompts.make(number, self.own_tokens, self.shared_tokens),
                self.output_tokens,
                self.sampling,
            )
            for number in range(self.requests)
        ]
        return flawless(await at_concurrency(stream, calls, self.concurrency))


def flawless(outcomes: list[BenchResult]) -> Figures:
    """Raises if a call failed, since the figures of such a run would flatter the server."""
    if errors := [outcome.error for outcome in outcomes if outcome.error]:
        raise RuntimeError(f"{len(errors)} of {len(outcomes)} calls failed; the first: {errors[0]}")
    return summarize(outcomes)


def lone_prompts(tokens: int, requests: int = 1) -> Workload:
    return Workload(1, requests, shared_tokens=0, own_tokens=tokens, output_tokens=1)


async def interference(stream: Stream) -> tuple[float, float]:
    """W4: the streams' p99 time between tokens, and the long prompts' median time."""
    streams = asyncio.create_task(Workload(4, 4, 0, own_tokens=32, output_tokens=512).run(stream))
    times_s = []
    while not streams.done():
        time_s = (await lone_prompts(2048).run(stream))["ttft_p50_s"]
        times_s.append(time_s)
    # The last had the server to itself for a while.
    return (await streams)["gap_p99_s"], median(times_s[:-1] or times_s)


WARM_UP = Workload(concurrency=4, requests=4, shared_tokens=0, own_tokens=128, output_tokens=8)
SAMPLED = {"temperature": 0.7, "top_p": 0.9, "presence_penalty": 0.5}
WORKLOADS = {
    "W1": Workload(concurrency=1, requests=3, shared_tokens=0, own_tokens=128, output_tokens=128),
    "W2": Workload(concurrency=16, requests=32, shared_tokens=0, own_tokens=256, output_tokens=64),
    "W3": Workload(concurrency=8, requests=32, shared_tokens=1024, own_tokens=64, output_tokens=32),
    "W5": Workload(32, 32, shared_tokens=0, own_tokens=32, output_tokens=96, sampling=SAMPLED),
    "W5 greedy": Workload(32, 32, shared_tokens=0, own_tokens=32, output_tokens=96),
}
