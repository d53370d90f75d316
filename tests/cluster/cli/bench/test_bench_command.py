"""`baton bench` as a user meets it: on Baton's own API, and on servers that misbehave."""

import asyncio
import json
import signal
import socket
import subprocess
import sys
import threading
from itertools import count
from pathlib import Path

import pytest

from cluster.cli import main as cli
from cluster.cli.bench.client import connect
from cluster.cli.bench.outcome import BenchRequest
from tests.benchmarks.scripted import HANG, Scripted, answer, model_list, token, usage
from tests.support.api import LocalServer, wait_until
from tests.support.commands import assert_refused, run_baton
from tests.support.models import prompt_of
from tests.support.reference import assert_same

SMALL = "--vocab-size 256 --prompt-tokens 20 --output-tokens 4"


@pytest.fixture(scope="module")
def api(tiny):
    server = LocalServer(tiny("neo-24"))
    server.url = f"http://127.0.0.1:{server.port}"
    yield server
    server.close()


@pytest.fixture
def bench(monkeypatch, capsys, tmp_path):
    monkeypatch.delenv("BATON_API_KEY", raising=False)
    monkeypatch.chdir(tmp_path)
    return lambda url, flags="": run_baton(capsys, "bench", url, *flags.split())


def figures_of(ended):
    assert ended.status == 0, ended
    return json.loads(ended.out)


def test_an_outcome_has_the_tokens_and_logprobs_of_the_model(api):
    async def run(*calls):
        async with connect(api.url) as client:
            return [await client.stream(call) for call in calls]

    prompt, hello = prompt_of(40), [{"role": "user", "content": "Hello"}]
    detailed, plain, chat = asyncio.run(
        run(
            BenchRequest(prompt, 12, {"return_token_ids": True, "logprobs": 0}),
            BenchRequest(prompt, 12),
            BenchRequest(hello, 12, {"return_token_ids": True, "logprobs": True}),
        )
    )
    assert_same(api.model, prompt, detailed.token_ids, detailed.logprobs, True)
    assert plain.text == api.complete(prompt, max_tokens=12)["choices"][0]["text"]
    assert (plain.token_ids, plain.logprobs, plain.cached_tokens) == ([], [], 32)
    assert len(detailed.token_ids) == len(chat.token_ids) == len(chat.logprobs) == 12
    assert [(o.error, len(o.chunks_s)) for o in (detailed, plain, chat)] == [(None, 12)] * 3


def test_the_counts_are_the_servers_and_only_a_seed_brings_cache_hits(api, bench):
    def run(flags=""):
        return figures_of(bench(api.url + "/v1/", f"{SMALL} --requests 5 --json {flags}"))

    before, first = api.total("generated_tokens"), run()
    assert (first["requests"], first["prompt_tokens"], first["output_tokens"]) == (5, 100, 20)
    assert api.total("generated_tokens") - before == 20 + 4  # and the trial request's
    assert first["cached_tokens"] == run("--rate 200")["cached_tokens"] == 0
    assert run(f"--seed {first['settings']['seed']}")["cached_tokens"] == 5 * 16


def test_a_conversation_reuses_the_kv_of_its_answers(api, bench):
    flags = "--vocab-size 256 --prompt-tokens 20 --output-tokens 14 --turns 2 --requests 4 --json"
    figures = figures_of(bench(api.url, flags))
    assert (figures["prompt_tokens"], figures["cached_tokens"]) == (2 * (20 + 54), 2 * 32)


@pytest.mark.parametrize("form", ["text", "chat"])
def test_conversations_run_as_text_and_as_chat(api, bench, form):
    flags = f"--prompts {form} --prompt-tokens 8 --output-tokens 3 --turns 2 --requests 2 --json"
    figures = figures_of(bench(api.url, flags))
    assert figures["output_tokens"] == 6 and figures["cached_tokens"] >= 32


def test_a_trace_must_be_scaled_to_fit_and_is_then_replayed_and_drawn(api, bench):
    row = '{"timestamp": %d, "input_length": 1024, "output_length": 30, "hash_ids": [0, %d]}\n'
    Path("trace").write_text(row % (0, 1) + row % (500, 2))
    flags = "--trace trace --vocab-size 256 --speed 50 --concurrency 1"
    assert_refused(bench(api.url, flags), "1,054 tokens with its answer, but at most 512 fit")
    ended = bench(api.url, f"{flags} --prompt-scale 0.0625 --output-scale 0.1 --plot run.png")
    assert ended.status == 0 and "128 in, of which 32 cached, and 6 out" in ended.out
    assert "2 of 2 ended, 0 failed, 0 open, 6 tokens" in ended.err
    assert Path("run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--concurrency 0", "--concurrency is '0'"),
        ("--rate nan", "--rate is 'nan'"),
        ("--prompts words", "--prompts is 'words'"),
        ("--fields [1]", "--fields is"),
        ('--fields {"n":2}', "cannot set n"),
        ("--speed 2", "--speed needs a --trace"),
        ("--trace t --rate 1", "drop --rate"),
        ("--trace missing", "cannot read the trace"),
        ("--think-s 1", "needs --turns"),
        ("--prompts chat --vocab-size 200", "does nothing"),
        ("--plot run.doc", "end its name with .png"),
        ("--api-key é", "visible ASCII"),
        ("--turns 2", "640 tokens with its answer"),
        ("--model other", "no model 'other', only tiny"),
        ("", "token ids must be from 0 to 259 (if the ids are at fault, set --vocab-size"),
    ],
)
def test_a_mistake_gets_one_line(api, bench, flags, message):
    assert_refused(bench(api.url, flags), message)


def test_a_wrong_url_gets_one_line(api, bench):
    address = api.url.removeprefix("http://")
    for url in address, f"ftp://{address}", "http://", "http://127.0.0.1:x", f"{api.url}?a":
        assert_refused(bench(url), "bad URL")
    ended = bench(f"http://user:hunter2@{address}")
    assert_refused(ended, "bad URL")
    assert "hunter2" not in ended.status
    assert_refused(bench(f"{api.url}/api"), "lists no model: check the URL")
    assert_refused(bench(f"{api.url}/api", "--model tiny"), "status 404")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert_refused(bench(f"http://127.0.0.1:{deaf.getsockname()[1]}"), "Connection refused")


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ({"models": model_list("a", "b\x1b[2J")}, r"--model; the server has a, b\x1b[2J"),
        ({"models": [b"<html>"]}, "lists no model"),
        ({"models": [503]}, "is not ready"),
        ({"models": [301]}, "redirects to"),
        ({"script": lambda _: [401]}, "wants an API key"),
        ({"script": lambda _: [token("a", finish="stop"), usage(1)]}, '{"ignore_eos": null}'),
    ],
)
def test_a_server_that_cannot_be_measured_gets_one_line(bench, server, message):
    with Scripted(**server) as server:
        assert_refused(bench(server.url), message)


def test_the_key_comes_from_the_flag_or_the_environment_and_is_never_shown(bench, monkeypatch):
    with Scripted(key="sesame") as server:
        assert_refused(bench(server.url), "wants an API key")
        monkeypatch.setenv("BATON_API_KEY", "sesame")
        assert_refused(bench(server.url, "--api-key barley"), "refused the API key")
        for flags in "", "--api-key sesame":
            ended = bench(server.url, f"--requests 1 --json {flags}")
            assert figures_of(ended)["requests"] == 1 and "sesame" not in ended.out + ended.err


def test_fields_are_added_and_removed_and_a_server_need_not_list_models(bench):
    with Scripted(models=[404]) as server:
        figures_of(bench(server.url, '--model m --json --fields {"ignore_eos":null,"top_k":5}'))
    assert len(server.bodies) == 1 + 32
    assert all(body["top_k"] == 5 and "ignore_eos" not in body for body in server.bodies)


def test_every_request_of_a_large_concurrency_is_open_at_once(bench):
    all_open = threading.Barrier(150, timeout=60)

    def script(body):
        if body["max_tokens"] == 1:
            all_open.wait()
        return answer(body)

    with Scripted(script) as server:
        ended = bench(server.url, "--concurrency 150 --requests 150 --output-tokens 1 --json")
    assert figures_of(ended)["output_tokens"] == 150


@pytest.mark.parametrize("failed", [2, 4])
def test_failures_are_reported_as_plain_text_with_their_own_status(bench, failed):
    numbers = count()

    def script(body):
        return [429, b"\x1b]0;busy\x07"] if 0 < next(numbers) <= failed else answer(body)

    with Scripted(script, model_list("$\\bad$\x1b[0m")) as server:
        ended = bench(server.url, "--requests 4 --plot run.svg")
    assert ended.status == 2 and f"of which {failed} failed" in ended.out
    assert ended.out.split()[-4:] == ["status", "429", str(failed), r"\x1b]0;busy\x07"]
    assert "\x1b" not in ended.out + ended.err
    assert "failed so far" in Path("run.svg").read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reports_what_was_measured_and_nothing_heavy_is_loaded(number):
    code = (
        "import sys; from cluster.cli.main import main\n"
        "try: main()\n"
        "finally: assert not {'torch', 'ray', 'transformers', 'matplotlib'} & set(sys.modules)"
    )
    numbers, pipes = count(), {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with Scripted(lambda body: answer(body) if next(numbers) <= 3 else [HANG]) as server:
        command = [sys.executable, "-c", code, "bench", server.url, "--concurrency", "2", "--json"]
        process = subprocess.Popen(command, cwd=Path(cli.__file__).parents[3], text=True, **pipes)
        wait_until(lambda: len(server.bodies) == 1 + 3 + 2 or process.poll() is not None)
        process.send_signal(number)
        out, err = process.communicate()
    assert process.returncode == 130 and "Traceback" not in err, err
    figures = json.loads(out)
    assert [figures[key] for key in ("requests", "failed", "unfinished")] == [3, 0, 2]
    assert figures["stopped"] and figures["output_tokens"] == 3 * 64
