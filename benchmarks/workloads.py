"""The standard workloads: random token ids, greedy, streamed, and past any end of text."""

import secrets
from dataclasses import dataclass

from cluster.bench.arrivals import at_concurrency
from cluster.bench.client import Call, Client, Outcome
from cluster.bench.prompts import Prompts
from cluster.bench.report import Figures, summarize
from cluster.bench.settings import VOCAB_SIZE


@dataclass(frozen=True)
class Workload:
    concurrency: int
    requests: int
    shared_tokens: int
    own_tokens: int
    output_tokens: int

    async def run(self, client: Client, vocab_size: int = VOCAB_SIZE) -> Figures:
        """With fresh prompts each time, or it would measure the prefix cache."""
        prompts = Prompts(secrets.randbits(64), vocab_size=vocab_size)
        calls = [
            Call(prompts.make(number, self.own_tokens, self.shared_tokens), self.output_tokens)
            for number in range(self.requests)
        ]
        return flawless(await at_concurrency(client.stream, calls, self.concurrency))


def flawless(outcomes: list[Outcome]) -> Figures:
    """Raises if a call failed, since the figures of such a run would flatter the server."""
    if errors := [outcome.error for outcome in outcomes if outcome.error]:
        raise RuntimeError(f"{len(errors)} of {len(outcomes)} calls failed; the first: {errors[0]}")
    return summarize(outcomes)


WARM_UP = Workload(concurrency=4, requests=4, shared_tokens=0, own_tokens=128, output_tokens=8)
WORKLOADS = {
    "W1": Workload(concurrency=1, requests=3, shared_tokens=0, own_tokens=128, output_tokens=128),
    "W2": Workload(concurrency=16, requests=32, shared_tokens=0, own_tokens=256, output_tokens=64),
    "W3": Workload(concurrency=8, requests=32, shared_tokens=1024, own_tokens=64, output_tokens=32),
}
