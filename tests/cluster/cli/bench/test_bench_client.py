"""The load generator's client, on the streams that other servers give and that broken ones do."""

import asyncio
import json
import time

import pytest

from cluster.cli.bench.client import connect
from cluster.cli.bench.events import MAX_LINE_BYTES, EventReader, MalformedStream
from cluster.cli.bench.outcome import BenchRequest
from cluster.cli.common.server_text import error_message
from tests.benchmarks.scripted import CUT, HANG, Scripted, event, token, usage

LAST = token("c", finish="length")


def stream(*parts, fields=None, timeout_s=600):
    async def run(url):
        async with connect(url, "m", timeout_s=timeout_s) as client:
            return await client.stream(BenchRequest([1], 3, fields or {}))

    with Scripted(lambda _: parts) as server:
        return asyncio.run(run(server.url))


def chat(finish=None, **delta):
    return event(choices=[{"delta": delta, "finish_reason": finish}])


@pytest.mark.parametrize(
    "parts",
    [
        [token("a"), token("b"), LAST, usage(3), b"data: [DONE]\n\n"],
        [token("a"), token("b"), LAST],
        [token("a"), token("b"), token("c"), token("", finish="length"), usage(3)],
        [token(""), token("abc"), token("", finish="length"), usage(3)],
        [b": ping\n\n", token("a").replace(b"data: ", b"data:"), token("b"), LAST, usage(3)],
        [part.replace(b"\n", b"\r\n") for part in (token("a"), token("b"), LAST, usage(3))],
        [chat(role="assistant"), *(chat(content=c) for c in "abc"), chat("length"), usage(3)],
        [chat(content=""), *(chat(content=c) for c in "abc"), chat("length"), usage(3)],
        [chat(role="assistant", reasoning="hm"), chat(content="ab"), chat("length", content="c")],
    ],
)
def test_each_token_is_timed_once_however_a_server_frames_it(parts):
    outcome = stream(*parts)
    assert (outcome.error, outcome.text, outcome.output_tokens) == (None, "abc", 3)
    assert len(outcome.chunks_s) == 3
    assert outcome.due_s < outcome.chunks_s[0] <= outcome.chunks_s[-1] <= outcome.ended_s


@pytest.mark.parametrize(
    ("parts", "error"),
    [
        ([token("a"), CUT], "ended early: the connection closed in mid-stream"),
        ([token("a"), token("b"), LAST, CUT], "ended early: the connection closed"),
        ([token("a"), b"data: [DONE]\n\n"], "ended early: no finish reason"),
        ([b'{"choices": [{"text": "not streamed"}]}'], "ended early: no finish reason"),
        ([token("a"), event(error={"message": "lost"}), CUT], "error event: lost"),
        ([token("a"), token("b", finish="stop"), usage(2)], "wrong length: 2 tokens of 3"),
        ([token("a"), token("b", finish="stop")], "wrong length: 2 tokens of 3"),
        ([*[token("a")] * 3, LAST, usage(4)], "wrong length: 4 tokens of 3"),
        ([token("", finish="length")], "wrong length: no token came"),
        ([b"data: {oops\n\n"], "malformed: "),
        ([b'data: {"choices": [{"text": "\xff"}]}\n\n'], "malformed: "),
        ([event(choices="none")], "malformed: Expected `array"),
        ([429, b'{"error": {"message": "busy"}}'], "status 429: busy"),
        ([307], "status 307: Temporary Redirect"),
        ([CUT], "connection: "),
    ],
)
def test_a_broken_answer_is_an_error_of_its_kind(parts, error):
    assert stream(*parts).error.startswith(error)


@pytest.mark.parametrize("parts", [[HANG], [token("a"), HANG]])
def test_silence_is_a_timeout(parts):
    assert stream(*parts, timeout_s=0.1).error == "timeout: nothing came for 0.1 s"


@pytest.mark.parametrize("fields", [{"ignore_eos": None}, {"ignore_eos": False}, {"stop": "."}])
def test_an_answer_may_be_short_if_the_call_lets_it_stop(fields):
    outcome = stream(token("a", finish="stop"), usage(1), fields=fields)
    assert (outcome.error, outcome.output_tokens) == (None, 1)


def test_latency_counts_from_when_the_call_was_due():
    async def run(url):
        async with connect(url) as client:
            return await client.stream(BenchRequest("Hi", 2), time.perf_counter() - 100)

    with Scripted() as server:
        assert asyncio.run(run(server.url)).ttft_s > 100


def test_tokens_can_be_watched_while_their_call_is_open():
    async def run(url):
        async with connect(url) as client:
            call = asyncio.create_task(client.stream(BenchRequest("Hi", 3)))
            async with asyncio.timeout(60):
                while client.open_chunks != 2:
                    await asyncio.sleep(0.001)
            call.cancel()
            await asyncio.wait([call])
            return client.open_chunks

    with Scripted(lambda _: [token("a"), token("b"), HANG]) as server:
        assert asyncio.run(run(server.url)) == 0


def test_events_are_read_however_the_network_cuts_them():
    data, reader = 'data: {"choices": [{"text": "é"}]}\n\n'.encode() * 2, EventReader()
    events = [event for byte in data for event in reader.feed(bytes([byte]))]
    assert [event.choices[0].text for event in events] == ["é", "é"]
    with pytest.raises(MalformedStream, match="a line is over"):
        list(reader.feed(bytes(MAX_LINE_BYTES + 1)))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (json.dumps({"error": {"message": "a\x1b[2J\r\n\x9bb\u202e"}}), r"a\x1b[2J \x9bb\u202e"),
        ('{"detail": "Not Found"}', "Not Found"),
        ('{"error": "\\ud800 é"}', r"\ud800 é"),
        ('{"detail": [1]}', '{"detail": [1]}'),
        ("[" * 100_000, "[" * 300 + "..."),
    ],
    ids=range(5),
)
def test_a_servers_message_becomes_one_line_of_plain_text(body, message):
    assert error_message(body.encode()) == message
