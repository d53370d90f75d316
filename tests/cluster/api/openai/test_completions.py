"""`/v1/completions` over scripted workers."""

from cluster.api.openai.completions import CompletionBody
from cluster.api.protocol.requests import OutputOptions
from tests.support.api import COMPLETIONS
from tests.support.models import EOS
from tests.support.scripted_api import LOGPROB, ScriptedApi

USAGE = {"prompt_tokens": 2, "completion_tokens": 3, "total_tokens": 5}
USAGE |= {"prompt_tokens_details": {"cached_tokens": 1}}


def test_a_body_leaves_to_the_model_what_it_does_not_set():
    body = {"prompt": "a", "top_p": 1, "temperature": None, "echo": True, "logprobs": 2}
    request = CompletionBody.parse(body).to_request()
    assert (request.sampling.top_p, request.sampling.temperature) == (1, None)
    assert (request.max_tokens, request.default_max_tokens) == (None, 16)
    assert (request.prompts, request.output) == (["a"], OutputOptions(echo=True, logprobs=2))


def test_a_whole_answer(model):
    status, answer = ScriptedApi(model, [*b"xy", EOS]).call(COMPLETIONS, {"prompt": "a"})
    assert status == 200 and answer.pop("id").startswith("cmpl-") and answer.pop("created")
    choice = {"index": 0, "text": "xy", "logprobs": None, "finish_reason": "stop"}
    head = {"object": "text_completion", "model": "tiny"}
    assert answer == head | {"choices": [choice], "usage": USAGE}


def test_a_stream_has_a_chunk_for_each_delta_and_then_the_usage(model):
    body = {"prompt": "a", "stream": True, "stream_options": {"include_usage": True}}
    _, (*chunks, last) = ScriptedApi(model, [*b"xy", EOS]).call(COMPLETIONS, body)
    shown = [(c["text"], c["finish_reason"]) for chunk in chunks for c in chunk["choices"]]
    assert shown == [("x", None), ("y", None), ("", "stop")]
    assert (last["choices"], last["usage"]) == ([], USAGE)


def test_an_echo_and_prompt_logprobs_each_have_their_own_number_of_alternatives(model):
    body = {"prompt": [*b"ab"], "max_tokens": 1, "echo": True, "logprobs": 1, "prompt_logprobs": 2}
    (choice,) = ScriptedApi(model, b"x").call(COMPLETIONS, body)[1]["choices"]
    assert choice["text"] == "abx"
    assert choice["logprobs"] == {
        "tokens": ["a", "b", "x"],
        "token_logprobs": [None, LOGPROB, LOGPROB],
        "top_logprobs": [None, {"A": -1, "b": LOGPROB}, {"A": -1, "x": LOGPROB}],
        "text_offset": [0, 1, 2],
    }
    first, second = choice["prompt_logprobs"]
    ranks = {entry["decoded_token"]: entry["rank"] for entry in second.values()}
    assert (first, ranks) == (None, {"b": 7, "A": 1, "B": 2})
