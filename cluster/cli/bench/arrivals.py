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
    """A call is taken only when it can start. The outcomes are in the order of their ends."""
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
    """Each call has its seconds from now, and `stream` is told the time that this comes to.

    A call that must wait for one of `concurrency` places is due no later for that.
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
    """The times of arrivals at a mean of `rate` a second, from 0 on."""
    rng, time_s = random.Random(seed), 0.0
    while True:
        yield time_s
        time_s += rng.expovariate(rate)


async def sleep_until(time_s: float) -> None:
    """It yields even if that time has passed, so that a burst does not hold up open streams."""
    await asyncio.sleep(time_s - time.perf_counter())
