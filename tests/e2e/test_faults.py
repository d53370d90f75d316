"""Real processes are killed, frozen and told to stop, and no stream changes."""

import os
import re
import signal

import psutil
import pytest

from tests.support.api import cached_tokens, wait_until
from tests.support.clusters import assert_stops_and_leaves_nothing, descendants
from tests.support.faults import PROMPT, TOKENS, assert_replaced_and_clean, cluster
from tests.support.models import prompt_of
from tests.support.streams import Stream


def signal_worker(api, role, number):
    """Send the signal to the worker of this role that is at work."""

    def busy():
        return [w for w in api.workers(role) if any(pool["held"] for pool in w["pools"])]

    (victim,) = wait_until(busy)
    os.kill(victim["pid"], number)
    return victim


class TestWithASpareDecodeWorker:
    @pytest.fixture(scope="class")
    @staticmethod
    def api(tiny, tmp_path_factory):
        flags = "--decode", "2", "--disaggregate", "always"
        yield from cluster(tiny, tmp_path_factory, *flags, size=3)

    @pytest.mark.parametrize(
        "number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], ids=lambda n: n.name
    )
    def test_a_stream_migrates_off_its_decode_worker(self, api, number):
        before = {worker["id"]: worker["generated_tokens"] for worker in api.workers("decode")}
        with api.braking():
            stream = Stream(api, PROMPT, TOKENS).read(5)
            victim = signal_worker(api, "decode", number)
            wait_until(lambda: not psutil.pid_exists(victim["pid"]))
        stream.read().assert_identical(api.calm)
        (spare,) = [w for w in api.workers() if w["id"] in before and w["id"] != victim["id"]]
        assert 0 < spare["generated_tokens"] - before[spare["id"]] <= TOKENS - 5
        assert_replaced_and_clean(api, victim)
        end = "has left" if number == signal.SIGTERM else "has died"
        wait_until(lambda: [x for x in api.terminal.lines(end) if f"pid {victim['pid']} " in x])

    @pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda n: n.name)
    def test_a_stream_outlives_its_prefill_worker_mid_transfer(self, api, number):
        prompt = prompt_of(1600)
        calm = Stream(api, prompt, 20, cache_salt=f"calm {number}").read()
        sent, prefilled = api.total("kv_bytes_sent"), api.total("prefilled_tokens", "decode")
        with api.braking():
            stream = Stream(api, prompt, 20, cache_salt=str(number))
            wait_until(lambda: api.total("kv_bytes_sent") > sent)
            victim = signal_worker(api, "prefill", number)
        stream.read().assert_identical(calm)
        assert api.total("prefilled_tokens", "decode") - prefilled == len(prompt)
        assert_replaced_and_clean(api, victim)
        received = api.total("kv_bytes_received")
        for seed in range(2):
            api.assert_same(api.complete(prompt_of(60, f"{seed} {number}")))
        assert api.total("kv_bytes_received") > received

    def test_the_terminal_shows_each_request_once_and_the_throughput_but_no_probe(self, api):
        for name in "first", "last":
            api.complete(PROMPT, {"X-Request-Id": name}, max_tokens=3)
        wait_until(lambda: api.terminal.lines("id=last ") and api.terminal.lines("Throughput: "))
        (line,) = api.terminal.lines("id=first ")
        assert re.match(r"[\d-]+ [\d:.]+ INFO ingress\[\d+\] POST /v1/completions 200 ", line)
        assert api.terminal.lines("/health 200") + api.terminal.lines("/status 200") == []

    def test_the_successor_of_a_dead_ingress_knows_the_caches(self, api):
        prompts = [prompt_of(200, seed) for seed in range(2)]
        for prompt in prompts:
            api.complete(prompt)
        pids = {c.pid for c in psutil.net_connections() if c.laddr.port == api.port}
        (ingress,) = [process for process in descendants(api.server) if process.pid in pids]
        with api.braking():  # it would outlast the wait, so the workers must drop it
            stream = Stream(api, PROMPT, 3900).read(5)
            ingress.kill()
            stream.close()
            ingress.wait(60)
            wait_until(api.is_healthy)
            api.wait_until_clean()
        before = api.total("kv_bytes_received")
        assert [cached_tokens(api.complete(prompt)) for prompt in prompts[::-1]] == [192, 192]
        partial_block_bytes = 2 * 4 * 2 * 16 * 64 * 4  # of both pools
        assert api.total("kv_bytes_received") - before == 2 * partial_block_bytes


class TestWithOneWorker:
    @pytest.fixture(scope="class")
    @staticmethod
    def api(tiny, tmp_path_factory):
        flags = "--prefill", "0", "--drain-timeout-s", "300", "--log-level", "warning"
        yield from cluster(tiny, tmp_path_factory, *flags, size=1)

    def test_health_follows_a_frozen_engine_and_requests_wait_for_the_next(self, api):
        with api.braking():
            stream = Stream(api, PROMPT, TOKENS).read(5)
            victim = signal_worker(api, "decode", signal.SIGSTOP)
        wait_until(lambda: not api.is_healthy())
        latecomer = Stream(api, PROMPT, TOKENS)
        stream.read().assert_identical(api.calm)
        latecomer.read().assert_identical(api.calm)
        assert_replaced_and_clean(api, victim)
        wait_until(lambda: api.terminal.lines(f"replaces {victim['id']} after"))
        assert api.terminal.lines(" INFO ") == []

    def test_a_draining_worker_takes_nothing_new_and_finishes_its_stream(self, api):
        with api.braking():
            stream = Stream(api, PROMPT, TOKENS).read(5)
            victim = signal_worker(api, "decode", signal.SIGTERM)
            wait_until(lambda: [worker["state"] for worker in api.workers()] == ["draining"])
            latecomer = Stream(api, [1], 3)
        stream.read().assert_identical(api.calm)
        latecomer.read()
        assert_replaced_and_clean(api, victim)
        assert api.total("generated_tokens") == 3

    def test_sigterm_then_ends_it_all(self, api):
        api.complete(prompt_of(50))
        assert_stops_and_leaves_nothing(api.server, api.server.process.terminate)
