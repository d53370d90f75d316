"""Keeps outcomes as they come, so that a run can be watched, and reported if it is stopped."""

import time
from dataclasses import replace

from cluster.cli.bench.client import LoadClient
from cluster.cli.bench.outcome import BenchRequest, BenchResult
from cluster.cli.common.progress_line import show_progress


class Progress:
    """Wraps a client's `stream`, to collect the outcomes and print running totals."""

    def __init__(self, client: LoadClient, requests: int | None) -> None:
        self.outcomes: list[BenchResult] = []
        self.open = 0
        self._client = client
        self._requests = requests
        self._failed = self._tokens = 0
        self._start_s = time.perf_counter()

    async def stream(self, call: BenchRequest, due_s: float | None) -> BenchResult:
        self.open += 1
        outcome = await self._client.stream(call, due_s)
        self.open -= 1
        if outcome.error:
            self._failed += 1
        self._tokens += outcome.output_tokens
        # Only the times and counts are kept: the prompts of a long run would fill memory.
        bare = replace(call, prompt="")
        self.outcomes.append(replace(outcome, call=bare, text="", token_ids=[], logprobs=[]))
        return outcome

    async def show(self) -> None:
        """Print the totals until cancelled."""
        await show_progress(self._line)

    def _line(self) -> str:
        elapsed_s = time.perf_counter() - self._start_s
        total = f" of {self._requests:,}" if self._requests else ""
        return (
            f"{elapsed_s:.0f} s: {len(self.outcomes):,}{total} ended, {self._failed:,} failed, "
            f"{self.open:,} open, {self._tokens + self._client.open_chunks:,} tokens"
        )
