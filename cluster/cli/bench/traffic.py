"""From settings to conversations, and the sending of them. A lone request is one of one turn."""

import math
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, takewhile
from pathlib import Path

from cluster.cli.bench.arrivals import at_concurrency, on_schedule, poisson, sleep_until
from cluster.cli.bench.outcome import BenchRequest, BenchResult
from cluster.cli.bench.prompts import Prompts, continued
from cluster.cli.bench.settings import Settings
from cluster.cli.common.trace import TraceRow, read_trace

Conversation = list[BenchRequest]  # each with only what its turn adds to the prompt
SendRequest = Callable[[BenchRequest, float | None], Awaitable[BenchResult]]


@dataclass(frozen=True)
class Traffic:
    """The conversations of a run, and when each one starts."""

    conversations: Iterator[Conversation]  # lazy, since a trace's prompts would take gigabytes
    times_s: Iterable[float] | None  # with none, each starts when another has ended
    requests: int | None
    longest_tokens: int  # of a prompt and its answer


def plan(settings: Settings) -> Traffic:
    """Make a run's traffic from settings whose defaults have been filled in."""
    assert settings.seed is not None
    prompts = Prompts(settings.seed, settings.prompts, settings.vocab_size)
    if settings.trace:
        return _replayed(read_trace(Path(settings.trace)), settings, prompts)
    turns = min(settings.turns, settings.requests or settings.turns)
    return Traffic(
        _conversations(settings, prompts),
        poisson(settings.rate, settings.seed) if settings.rate else None,
        None if settings.duration_s else settings.requests,
        settings.shared_tokens + turns * (settings.prompt_tokens + settings.output_tokens),
    )


async def send(stream: SendRequest, traffic: Traffic, settings: Settings) -> None:
    talk, duration_s = partial(converse, stream, settings.think_s), settings.duration_s or math.inf
    if traffic.times_s is None:
        end_s = time.perf_counter() + duration_s
        in_time = takewhile(lambda _: time.perf_counter() < end_s, traffic.conversations)
        await at_concurrency(talk, in_time, settings.concurrency or 1)
    else:
        times_s = takewhile(lambda time_s: time_s < duration_s, traffic.times_s)
        schedule = zip(times_s, traffic.conversations, strict=False)
        await on_schedule(talk, schedule, settings.concurrency)


async def converse(
    stream: SendRequest, think_s: float, turns: Conversation, due_s: float | None = None
) -> None:
    """Send a conversation's turns. A failed turn ends it, as there is no answer to go on from."""
    outcome = await stream(turns[0], due_s)
    for turn in turns[1:]:
        if outcome.error:
            return
        request = replace(turn, prompt=continued(outcome, turn.prompt))
        due_s = outcome.ended_s + think_s
        await sleep_until(due_s)
        outcome = await stream(request, due_s)


def request_fields(settings: Settings) -> dict[str, object]:
    needs_ids = settings.turns > 1 and settings.prompts == "tokens"
    return {"return_token_ids": needs_ids or None, **(settings.fields or {})}


def _conversations(settings: Settings, prompts: Prompts) -> Iterator[Conversation]:
    fields, total = request_fields(settings), settings.requests or math.inf

    def turn(number: int) -> BenchRequest:
        shared_tokens = 0 if number % settings.turns else settings.shared_tokens
        prompt = prompts.make(number, settings.prompt_tokens, shared_tokens)
        return BenchRequest(prompt, settings.output_tokens, fields)

    for first in takewhile(lambda number: number < total, count(0, settings.turns)):
        yield [turn(number) for number in range(first, first + settings.turns) if number < total]


def _replayed(rows: list[TraceRow], settings: Settings, prompts: Prompts) -> Traffic:
    duration_s, fields = settings.duration_s or math.inf, request_fields(settings)
    rows = [row for row in rows[: settings.requests] if row.arrival_s / settings.speed < duration_s]

    def lengths(row: TraceRow) -> tuple[int, int]:
        prompt = max(1, round(row.prompt_tokens * settings.prompt_scale))
        output = max(1, round(row.output_tokens * settings.output_scale))
        return min(prompt, settings.max_prompt_tokens or prompt), output

    def request(row: TraceRow) -> BenchRequest:
        prompt, output = lengths(row)
        return BenchRequest(prompts.of_row(row, settings.prompt_scale, prompt), output, fields)

    return Traffic(
        ([request(row)] for row in rows),
        [row.arrival_s / settings.speed for row in rows],
        len(rows),
        max(sum(lengths(row)) for row in rows),
    )
