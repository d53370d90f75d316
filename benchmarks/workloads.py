"""The standard workloads: random token ids, greedy, streamed, and past any end of text."""

import random
from dataclasses import dataclass

from benchmarks.load import Call

ORDINARY_TOKENS = range(100, 30_000)


@dataclass(frozen=True)
class Workload:
    concurrency: int
    requests: int
    shared_tokens: int
    own_tokens: int
    output_tokens: int

    def calls(self, rng: random.Random, tokens: range = ORDINARY_TOKENS) -> list[Call]:
        """Fresh prompts each time, or a run would measure the prefix cache."""
        shared = rng.choices(tokens, k=self.shared_tokens)
        prompts = (shared + rng.choices(tokens, k=self.own_tokens) for _ in range(self.requests))
        return [Call(prompt, self.output_tokens) for prompt in prompts]


WARM_UP = Workload(concurrency=4, requests=4, shared_tokens=0, own_tokens=128, output_tokens=8)
WORKLOADS = {
    "W1": Workload(concurrency=1, requests=3, shared_tokens=0, own_tokens=128, output_tokens=128),
    "W2": Workload(concurrency=16, requests=32, shared_tokens=0, own_tokens=256, output_tokens=64),
    "W3": Workload(concurrency=8, requests=32, shared_tokens=1024, own_tokens=64, output_tokens=32),
}
