"""A load generator for any OpenAI-compatible server."""

import asyncio
import json
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

import aiohttp
import numpy as np


@dataclass(frozen=True)
class Call:
    prompt: list[int]
    output_tokens: int


@dataclass
class Timing:
    """One streamed call. Times are from `time.perf_counter`."""

    due_s: float
    chunks_s: list[float] = field(default_factory=list)
    output_tokens: int = 0
    cached_tokens: int = 0
    error: str | None = None


@dataclass(frozen=True)
class Summary:
    tokens_per_s: float
    first_token_p50_s: float
    between_tokens_p50_s: float
    between_tokens_p99_s: float
    cached_tokens: int


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str, model: str) -> None:
        self._session = session
        self._url = f"{url}/v1/completions"
        self._model = model

    async def stream(self, call: Call) -> Timing:
        body = {
            "model": self._model,
            "prompt": call.prompt,
            "max_tokens": call.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        timing = Timing(due_s=time.perf_counter())
        try:
            async with self._session.post(self._url, json=body) as response:
                if not response.ok:
                    timing.error = f"status {response.status}: {await response.text()}"
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        _record(timing, line.removeprefix(b"data: "))
        except aiohttp.ClientError as error:
            timing.error = repr(error)
        if timing.error is None and timing.output_tokens != call.output_tokens:
            timing.error = f"{timing.output_tokens} tokens of {call.output_tokens} came"
        return timing

    async def run(self, calls: Iterable[Call], concurrency: int) -> list[Timing]:
        """Keep `concurrency` calls open until none is left."""
        remaining = iter(calls)

        async def user() -> list[Timing]:
            return [await self.stream(call) for call in remaining]

        by_user = await asyncio.gather(*(user() for _ in range(concurrency)))
        return [timing for timings in by_user for timing in timings]


def _record(timing: Timing, data: bytes) -> None:
    event = json.loads(data)
    if "error" in event:
        timing.error = str(event["error"])
    if event.get("choices"):
        timing.chunks_s.append(time.perf_counter())
    if usage := event.get("usage"):
        timing.output_tokens = usage["completion_tokens"]
        timing.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)


def summarise(timings: list[Timing]) -> Summary:
    """Raises if a call failed, since the figures of such a run would flatter the server."""
    if errors := [timing.error for timing in timings if timing.error]:
        raise RuntimeError(f"{len(errors)} of {len(timings)} calls failed; the first: {errors[0]}")
    duration_s = max(t.chunks_s[-1] for t in timings) - min(t.due_s for t in timings)
    gaps_s = [b - a for timing in timings for a, b in pairwise(timing.chunks_s)] or [0.0]
    return Summary(
        tokens_per_s=sum(timing.output_tokens for timing in timings) / duration_s,
        first_token_p50_s=float(np.median([t.chunks_s[0] - t.due_s for t in timings])),
        between_tokens_p50_s=float(np.median(gaps_s)),
        between_tokens_p99_s=float(np.percentile(gaps_s, 99)),
        cached_tokens=sum(timing.cached_tokens for timing in timings),
    )
