"""What the load generator sends and when, and its arithmetic. No server is involved."""

import asyncio
import time
from itertools import count, islice, pairwise, takewhile
from statistics import fmean, stdev

import pytest

from cluster.cli.bench.arrivals import at_concurrency, on_schedule, poisson
from cluster.cli.bench.outcome import BenchRequest, BenchResult
from cluster.cli.bench.report import format_figures, summarize
from cluster.cli.bench.settings import Settings
from cluster.cli.bench.traffic import plan, send
from cluster.ingress.planner import Targets

TRACE = """\
{"timestamp": 1000, "input_length": 1300, "output_length": 20, "hash_ids": [0, 1, 2]}
{"timestamp": 1020, "input_length": 1100, "output_length": 1, "hash_ids": [0, 1, 3]}
{"timestamp": 1060, "input_length": 600, "output_length": 40, "hash_ids": [0, 4]}
{"timestamp": 1100, "input_length": 2, "output_length": 8, "hash_ids": []}
"""


def sent(error=None, token_ids=(7, 8), **flags):
    """The outcomes of a run in which every answer comes at once."""
    settings, outcomes = Settings(**flags).with_defaults(), []

    async def stream(call, due_s):
        now_s = time.perf_counter()
        answer = {"text": "!?", "token_ids": list(token_ids), "output_tokens": 2, "error": error}
        outcomes.append(BenchResult(call, due_s or now_s, [now_s], ended_s=now_s, **answer))
        await asyncio.sleep(0)
        return outcomes[-1]

    asyncio.run(send(stream, plan(settings), settings))
    assert all(outcome.chunks_s[0] >= outcome.due_s - 1e-6 for outcome in outcomes)
    return outcomes


def prompts(**flags):
    return [outcome.call.prompt for outcome in sent(**flags)]


def shared_tokens(*made):
    return len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*made, strict=False))))


def offsets_s(outcomes):
    return pytest.approx([outcome.due_s - outcomes[0].due_s for outcome in outcomes], abs=1e-6)


def test_a_call_is_taken_only_when_one_of_the_places_is_free():
    ended, open_when_taken, started = [], [], [asyncio.Event() for _ in range(10)]

    def calls():
        for number in range(10):
            open_when_taken.append(number - len(ended))
            yield number

    async def stream(number):
        started[number].set()
        await asyncio.wait_for(started[min(number + 2, 9)].wait(), 60)  # so they end one by one
        ended.append(number)
        return -number

    assert sorted(asyncio.run(at_concurrency(stream, calls(), 3))) == list(range(-9, 1))
    assert open_when_taken == [0, 1] + [2] * 8


def test_calls_that_fail_at_once_leave_time_for_other_tasks():
    async def stream(number):
        return number

    async def run():
        other = asyncio.create_task(asyncio.sleep(0))
        return await at_concurrency(stream, takewhile(lambda _: not other.done(), range(100)), 1)

    assert len(asyncio.run(run())) < 100


def test_scheduled_calls_do_not_wait_for_answers():
    all_open = asyncio.Barrier(5)

    async def stream(number, _):
        await asyncio.wait_for(all_open.wait(), 60)
        return number

    schedule = [(number / 1000, number) for number in range(5)]
    assert sorted(asyncio.run(on_schedule(stream, schedule))) == list(range(5))


def test_the_wait_for_a_place_counts_as_latency():
    async def stream(_, due_s):
        await asyncio.sleep(0.011)
        return time.perf_counter() - due_s

    latencies_s = asyncio.run(on_schedule(stream, [(0, None)] * 4, concurrency=1))
    assert all(latency_s > 0.01 * n for n, latency_s in zip(count(1), latencies_s))
    assert len(latencies_s) == 4


def test_poisson_gaps_are_exponential_and_a_run_follows_them_for_its_duration():
    gaps_s = [b - a for a, b in pairwise(islice(poisson(50, seed=1), 10_000))]
    assert [fmean(gaps_s), stdev(gaps_s)] == pytest.approx([0.02, 0.02], rel=0.05)
    times_s = [time_s for time_s in islice(poisson(1000, seed=3), 500) if time_s < 0.05]
    assert len(times_s) > 32
    assert times_s == offsets_s(sent(rate=1000, duration_s=0.05, seed=3))


def test_fixed_concurrency_goes_on_for_its_duration():
    start_s = time.perf_counter()
    sent(duration_s=0.05, prompt_tokens=1)
    assert time.perf_counter() - start_s >= 0.05


@pytest.mark.parametrize("form", ["tokens", "text", "chat"])
def test_prompts_are_fresh_unless_a_seed_is_given(form):
    assert prompts(prompts=form, seed=0) == prompts(prompts=form, seed=0)
    assert len(set(map(str, prompts(prompts=form) + prompts(prompts=form)))) == 64


def test_prompts_have_their_lengths_and_share_only_the_prefix():
    made = prompts(shared_tokens=10, prompt_tokens=5, vocab_size=200, seed=0)
    assert {len(prompt) for prompt in made} == {15}
    assert shared_tokens(*made) == 10
    assert 100 <= min(map(min, made)) < max(map(max, made)) < 200
    assert {len(text.split()) for text in prompts(prompts="text", prompt_tokens=9)} == {9}


def test_a_turn_continues_from_the_servers_answer():
    flags = {"turns": 2, "requests": 3, "concurrency": 1, "prompt_tokens": 4, "shared_tokens": 1}
    first, second, other = prompts(**flags)
    assert (second[:7], len(second), len(other)) == ([*first, 7, 8], 11, 5)
    assert len(prompts(token_ids=(), **flags)[1]) == 11
    first, second, _ = prompts(prompts="text", **flags)
    assert second.startswith(f"{first}!? ")
    first, second, _ = prompts(prompts="chat", **flags)
    assert second[:2] == [*first, {"role": "assistant", "content": "!?"}]
    assert (len(second), second[2]["role"]) == (3, "user")


def test_a_turn_is_due_after_the_pause_and_none_follows_a_failure():
    first, second = sent(turns=2, requests=2, think_s=0.02)
    assert second.due_s == first.ended_s + 0.02
    assert len(sent(error="status 500: no", turns=3, requests=6)) == 2


def test_a_scaled_trace_keeps_its_times_and_its_sharing(tmp_path):
    (tmp_path / "trace").write_text(TRACE)
    flags = {"trace": str(tmp_path / "trace"), "speed": 2, "prompt_scale": 0.1, "seed": 0}
    outcomes = sent(output_scale=0.25, **flags)
    assert offsets_s(outcomes) == [0, 0.01, 0.03, 0.05]
    assert [outcome.call.output_tokens for outcome in outcomes] == [5, 1, 10, 2]
    made = [outcome.call.prompt for outcome in outcomes]
    assert [shared_tokens(made[0], other) for other in made] == [130, 102, 51, 0]
    assert list(map(len, made)) == [130, 110, 60, 1]
    assert prompts(max_prompt_tokens=70, requests=3, **flags) == [p[:70] for p in made[:3]]
    assert prompts(duration_s=0.02, **flags) == made[:2]


def test_figures_are_those_worked_out_by_hand():
    def outcome(due_s, chunks_s, tokens, **more):
        return BenchResult(BenchRequest("", tokens), due_s, chunks_s, output_tokens=tokens, **more)

    outcomes = [
        outcome(10, [11, 12, 15], 5, prompt_tokens=30, cached_tokens=16),  # with drafts; good
        outcome(11, [14], 1, prompt_tokens=10),  # a late first token
        outcome(12, [14, 16], 2),  # a slow second one
        outcome(13, [13.5], 1, error="ended early: cut", ended_s=20),
        outcome(14, [], 0, error="status 429: first: busy"),
        outcome(15, [], 0, error="status 429: second"),
    ]
    figures = summarize(outcomes, Targets(ttft_s=2, tbt_s=1))
    expected = (
        {"requests": 6, "failed": 3, "duration_s": 10, "prompt_tokens": 40, "cached_tokens": 16}
        | {"requests_per_s": 0.3, "tokens_per_s": 0.8, "output_tokens": 8}
        | {"met_rate": 1 / 6, "good_requests_per_s": 0.1, "good_tokens_per_s": 0.5}
        | {"ttft_mean_s": 2, "ttft_p50_s": 2, "ttft_p99_s": 3, "latency_max_s": 5}
        | {"gap_p50_s": 2, "gap_max_s": 3, "tbt_mean_s": 1.5}
    )
    assert {key: figures[key] for key in expected} == pytest.approx(expected)
    lines = [" ".join(line.split()) for line in format_figures(figures).splitlines()]
    assert "First token 2,000.0 2,000.0 3,000.0 3,000.0 3,000.0" in lines
    assert lines[-2:] == ["ended early 1 cut", "status 429 2 first: busy"]


def test_with_nothing_measured_there_is_no_latency():
    figures = summarize([])
    assert (figures["ttft_p99_s"], figures["tokens_per_s"], figures["met_rate"]) == (None, 0, 0)
    assert "Milliseconds" not in format_figures(figures)
