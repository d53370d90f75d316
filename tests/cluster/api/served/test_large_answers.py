"""One call's answer takes bounded memory and stays off the event loop, and `priority` is opt-in."""

import threading

import pytest

from cluster.api.openai.writer import OpenAIWriter
from cluster.api.pipeline import answer_size
from tests.support.api import CHAT, COMPLETIONS
from tests.support.models import prompt_of
from workers.protocol.messages import Generate

HELLO = [{"role": "user", "content": "Hello"}]


def test_past_the_limit_it_is_refused_before_any_work(api):
    before = api.total("prefilled_tokens")
    body = {"prompt": [[1]] * 256, "n": 2, "max_tokens": 196, "logprobs": 20}
    status, answer = api.call(COMPLETIONS, body)
    assert (status, answer["error"]["param"]) == (400, "max_tokens")
    assert "195 tokens for each choice" in answer["error"]["message"]
    assert api.total("prefilled_tokens") == before


def test_a_default_length_is_lowered_to_fit_and_text_and_streams_have_no_limit(api, monkeypatch):
    monkeypatch.setattr(answer_size, "MAX_ENTRIES", 24)
    body = {"messages": HELLO, "n": 2, "ignore_eos": True}
    detailed = {"logprobs": True, "top_logprobs": 2}
    _, answer = api.call(CHAT, body | detailed)
    assert [len(choice["logprobs"]["content"]) for choice in answer["choices"]] == [4, 4]
    assert api.call(CHAT, body | {"max_tokens": 13, "return_token_ids": True})[0] == 400
    assert api.call(CHAT, body | {"max_tokens": 13})[0] == 200
    assert api.call(CHAT, body | detailed | {"max_tokens": 13, "stream": True})[0] == 200


@pytest.fixture
def encoding_threads(monkeypatch):
    """Whether each choice was built on a thread of asyncio's pool, and so not on the loop."""
    build, off_loop = OpenAIWriter._choice, []

    def build_and_note(*arguments):
        off_loop.append(threading.current_thread().name.startswith("asyncio"))
        return build(*arguments)

    monkeypatch.setattr(OpenAIWriter, "_choice", build_and_note)
    return off_loop


def test_many_copies_of_a_prompts_ids_are_encoded_off_the_loop(api, encoding_threads, monkeypatch):
    monkeypatch.setattr("cluster.api.http.response.PART_BYTES", 4096)
    prompts = [prompt_of(400, seed) for seed in range(2)]
    answer = api.complete(prompts, n=32, max_tokens=1, logprobs=None)
    assert [choice["prompt_token_ids"] for choice in answer["choices"][31:33]] == prompts
    assert encoding_threads == [True] * 64 and answer["usage"]["completion_tokens"] == 64


def test_a_small_answer_is_sent_at_once_with_its_length(api, encoding_threads):
    response = api.open(COMPLETIONS, {"prompt": "a", "max_tokens": 2}).getresponse()
    assert int(response.getheader("content-length")) == len(response.read())
    assert encoding_threads == [False]


@pytest.mark.parametrize(("policy", "expected"), [("fcfs", 0), ("priority", -5)])
def test_priority_reaches_the_workers_only_if_it_is_turned_on(api, monkeypatch, policy, expected):
    own, seen = api.add_ingress(scheduling_policy=policy), []
    for engine in api.engines:

        def on_message(peer, message, handle=engine.core.on_message):
            seen.extend([message.request.priority] if isinstance(message, Generate) else [])
            handle(peer, message)

        monkeypatch.setattr(engine.core, "on_message", on_message)
    own.complete(prompt_of(20), max_tokens=1, priority=-5, prompt_logprobs=0)
    assert seen == [expected] * 2  # the prompt's logprobs are a request of their own
