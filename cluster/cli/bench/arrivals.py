"""When requests are sent: as others end, or at set times however the server is doing."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TypeVar

C = TypeVar("C")  # a call, or a whole conversation
R = TypeVar("R")


async def at_concurrency(
    stream: Callable[[C], Awaitable[R]], calls: Iterable[C], concurrency: int
) -> list[R]:
    """Keep `concurrency` calls open, and return their outcomes in the order of their ends.

    A call is taken from `calls` only when it can start.
    """
    remaining, outcomes = iter(calls), []

    async def user() -> None:
        for call in remaining:
            outcomes.append(await stream(call))
            await asyncio.sleep(0)  # with no route, a call fails without ever yielding

    async with asyncio.TaskGroup() as users:
        for _ in range(concurrency):
            users.create_task(user())
    return outcomes


async def on_schedule(
    stream: Callable[[C, float], Awaitable[R]],
    schedule: Iterable[tuple[float, C]],
    concurrency: int | None = None,
) -> list[R]:
    """Start each call at its offset in seconds from now, and tell `stream` when it was due.

    A call that must wait because `concurrency` others are open is due no later for that.
    """
    start_s, outcomes = time.perf_counter(), []
    semaphore = asyncio.Semaphore(concurrency) if concurrency else None

    async def send(call: C, due_s: float) -> None:
        outcomes.append(await stream(call, due_s))
        if semaphore:
            semaphore.release()

    async with asyncio.TaskGroup() as open_calls:
        for offset_s, call in schedule:
            await sleep_until(start_s + offset_s)
            if semaphore:
                await semaphore.acquire()
            open_calls.create_task(send(call, start_s + offset_s))
    return outcomes


def poisson(rate: float, seed: int) -> Iterator[float]:
    """Yield the times of arrivals at a mean of `rate` a second, from 0 on."""
    rng, time_s = random.Random(seed), 0.0
    while True:
        yield time_s
        time_s += rng.expovariate(rate)


async def sleep_until(time_s: float) -> None:
    """Sleep, and yield even if the time has passed, so that a burst holds up no open stream."""
    await asyncio.sleep(time_s - time.perf_counter())
