"""No field of vLLM's that changes an answer is ignored, and loose values are taken as meant."""

import json
import re
from unittest import mock

import pytest

from cluster.api.openai.chat import ChatBody
from cluster.api.openai.completions import CompletionBody
from cluster.api.pipeline.served_model import GenerationDefaults
from cluster.api.pipeline.validation import worker_request
from cluster.api.protocol.errors import ApiError
from cluster.api.protocol.requests import GenerationRequest
from kvtransfer.cache_specs import attention_spec
from kvtransfer.layout import PoolId
from tests.support.api import CHAT, COMPLETIONS
from tests.support.models import CONTEXT, EOS, prompt_of
from tests.support.views import worker_info
from workers.protocol.capacity import TARGET, Capacity
from workers.runner.grammars.processes import ForkServer

MESSAGES = [{"role": "user", "content": "Hello"}]
BODIES = {CompletionBody: {"prompt": "Hello"}, ChatBody: {"messages": MESSAGES}}

# The fields of `CompletionRequest` and `ChatCompletionRequest` in vLLM 0.36, and a few older ones.
# Each has a value that asks for something, and a refused one also has a value that does not.
HONOURED = {
    "allowed_token_ids": [5],
    "bad_words": ["a"],
    "cache_salt": "salt",
    "frequency_penalty": 1,
    "ignore_eos": True,
    "include_stop_str_in_output": True,
    "length_penalty": 2,
    "logit_bias": {"5": 1},
    "logprobs": True,
    "max_tokens": 5,
    "min_p": 0.5,
    "min_tokens": 1,
    "model": "tiny",
    "n": 2,
    "presence_penalty": 1,
    "priority": 1,
    "prompt_logprobs": 1,
    "repetition_penalty": 2,
    "response_format": {"type": "json_object"},
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
    "seed": 1,
    "skip_special_tokens": False,
    "stop": ["a"],
    "stop_token_ids": [5],
    "stream": True,
    "stream_options": {"include_usage": True},
    "structured_outputs": {"regex": "a"},
    "temperature": 0.5,
    "top_k": 5,
    "top_p": 0.5,
    "truncate_prompt_tokens": 5,
    "use_beam_search": True,
}
HONOURED_IN = {
    CompletionBody: {"add_special_tokens": False, "echo": True},
    ChatBody: {
        "add_generation_prompt": False,
        "add_special_tokens": True,
        "chat_template_kwargs": {"a": 1},
        "continue_final_message": True,
        "include_reasoning": False,
        "max_completion_tokens": 5,
        "parallel_tool_calls": False,
        "reasoning_effort": "low",
        "tool_choice": "none",
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "top_logprobs": 1,
    },
}
REFUSED = {
    "best_of": (2, 1),
    "ec_transfer_params": ({"a": 1}, {}),
    "guided_whitespace_pattern": ("", None),
    "kv_transfer_params": ({"do_remote_decode": True}, {}),
    "logits_processors": (["a.b"], []),
    "logprob_token_ids": ([5], []),
    "prompt_embeds": ("AAAA", None),
    "repetition_detection": ({"max_pattern_size": 3, "min_count": 2}, {"max_pattern_size": 0}),
    "return_prompt_text": (True, False),
    "return_weight_versions": (True, False),
    "structural_tag": ("{}", ""),
    "suffix": ("a", ""),
    "thinking_token_budget": (0, -1),
    "truncation_side": ("right", "left"),
    "vllm_xargs": ({"a": 1}, {}),
    "watermarking": (True, False),
}
REFUSED_IN_CHAT = {
    "chat_template": ("{{ 1 }}", ""),
    "documents": ([{"text": "a"}], []),
    "echo": (True, False),
}
WITHOUT_EFFECT = {
    # Labels, and the size of a stream's chunks.
    "request_id": "a",
    "session_id": "a",
    "stream_interval": 5,
    "user": "a",
    # For media, which is refused, and for routes and outputs that only vLLM has.
    "media_io_kwargs": {"image": {}},
    "mm_payload": "none",
    "mm_processor_kwargs": {"a": 1},
    "return_mm_kwargs": False,
    "return_token_offsets": True,
    "routed_experts_prompt_start": 1,
    # No space is ever added.
    "spaces_between_special_tokens": False,
}


@pytest.mark.parametrize("schema", BODIES)
def test_each_of_vllms_fields_is_read_or_refused_or_changes_nothing(schema):
    def parse(**fields):
        return schema.parse(BODIES[schema] | fields)

    for name, value in (HONOURED | HONOURED_IN[schema]).items():
        assert getattr(parse(**{name: value}), name) != getattr(parse(), name), name
    for name, (asking, idle) in (REFUSED | (REFUSED_IN_CHAT if schema is ChatBody else {})).items():
        parse(truncate_prompt_tokens=5, **{name: idle})
        with pytest.raises(ApiError, match=f"^{name}: .*not supported"):
            parse(truncate_prompt_tokens=5, **{name: asking})
    assert parse(**WITHOUT_EFFECT) == parse()


@pytest.mark.parametrize(
    ("schema", "loose", "meant"),
    [
        (CompletionBody, {"seed": -1}, {}),
        (ChatBody, {"seed": -1.0}, {}),
        (CompletionBody, {"stop": ""}, {}),
        (ChatBody, {"stop": [""], "bad_words": [""]}, {}),
        (ChatBody, {"stop": ["", "a", None], "bad_words": "b"}, {"stop": "a", "bad_words": ["b"]}),
        (CompletionBody, {"logprobs": False}, {}),
        (CompletionBody, {"logprobs": True}, {"logprobs": 1}),
        (ChatBody, {"logprobs": 1, "top_logprobs": 2.0}, {"logprobs": True, "top_logprobs": 2}),
        (ChatBody, {"max_completion_tokens": 2.0}, {"max_completion_tokens": 2}),
        (CompletionBody, {"max_tokens": 2.0, "n": 2.0, "best_of": 2}, {"max_tokens": 2, "n": 2}),
        (CompletionBody, {"top_k": -1.0, "min_tokens": 1.0}, {"top_k": -1, "min_tokens": 1}),
        (CompletionBody, {"prompt": [[1.0, 2]]}, {"prompt": [1, 2]}),
        (CompletionBody, {"stop_token_ids": [1.0]}, {"stop_token_ids": [1]}),
    ],
)
def test_a_loose_value_is_taken_as_meant(schema, loose, meant):
    ours, expected = (schema.parse(BODIES[schema] | fields) for fields in (loose, meant))
    assert ours.model_dump_json() == expected.model_dump_json()


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 2.5},
        {"max_tokens": True},
        {"stop_token_ids": [1.5]},
        {"allowed_token_ids": []},
        {"allowed_token_ids": [9999]},
        {"allowed_token_ids": [97], "bad_words": ["a"]},
        {"allowed_token_ids": [97], "bad_words": ["aa"]},
        {"allowed_token_ids": [EOS], "min_tokens": 1},
        {"allowed_token_ids": [97, EOS], "use_beam_search": True, "n": 2},
        {"bad_words": ["a"] * 129},
        {"bad_words": ["a" * 65]},
        {"bad_words": [f"{number:020}" for number in range(100)]},
        {"bad_words": ["\ud800"]},
    ],
)
def test_a_bad_value_is_refused_by_name(api, fields):
    status, answer = api.call(COMPLETIONS, {"prompt": "Hello"} | fields)
    assert (status, answer["error"]["param"]) == (400, next(iter(fields)))


def texts(api, **fields):
    return [choice["text"] for choice in api.complete("Hello", **fields)["choices"]]


def test_a_seed_of_minus_one_is_no_seed(api):
    assert texts(api, seed=-1, temperature=1) != texts(api, seed=-1, temperature=1)


@pytest.mark.parametrize("mode", [{"temperature": 5}, {"use_beam_search": True}])
def test_bad_words_and_allowed_tokens(api, mode):
    fields = {"allowed_token_ids": [*b"abcde"], "n": 2, "max_tokens": 40, "seed": 0} | mode
    (free, _) = texts(api, **fields)
    pairs = (free[at : at + 2] for at in range(39))
    words = [free[0], next((pair for pair in pairs if free[0] not in pair), "ab")]
    for text in texts(api, bad_words=words, **fields):
        assert re.fullmatch("[a-e]{40}", text) and not any(word in text for word in words)


def test_bans_beside_a_grammar(api):
    assert texts(api, guided_regex="[ab]{4}", bad_words=["a"]) == ["bbbb"]
    body = {"prompt": "Hello", "guided_choice": ["Rome"], "bad_words": ["Rome"]}
    status, answer = api.call(COMPLETIONS, body)
    assert status == 400 and "bad_words" in answer["error"]["message"]


def test_a_grammar_that_spells_a_special_token(api):
    assert texts(api, guided_choice=["a</s>"]) == ["a</s>"]
    assert json.loads(*texts(api, guided_json={"const": "<s>"})) == "<s>"


def test_the_prompts_of_a_call_share_one_compile(api):
    with mock.patch.object(ForkServer, "fork", autospec=True, side_effect=ForkServer.fork) as fork:
        assert len(api.complete([[1], [2], [3]], guided_regex="[a-z]{99}")["choices"]) == 3
    assert fork.call_count == 1


def test_tokens_as_token_ids(api):
    (choice,) = api.complete("Hello", max_tokens=2, return_tokens_as_token_ids=True)["choices"]
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]


def limit_and_asked(message):
    pattern = r"This model's maximum context length is (\d+) tokens. However, you requested (\d+) "
    return tuple(map(int, re.search(pattern, message).groups()))


@pytest.mark.parametrize(
    ("path", "body", "asked"),
    [
        (COMPLETIONS, {"prompt": prompt_of(CONTEXT)}, CONTEXT + 1),
        (COMPLETIONS, {"prompt": prompt_of(600), "max_tokens": 0, "echo": True}, 600),
        (COMPLETIONS, {"prompt": prompt_of(500), "max_tokens": 20, "stream": True}, 520),
        (CHAT, {"messages": MESSAGES, "max_completion_tokens": 500}, 523),
    ],
)
def test_past_the_context(api, path, body, asked):
    status, answer = api.call(path, body)
    assert (status, limit_and_asked(answer["error"]["message"])) == (400, (CONTEXT, asked))


@pytest.mark.parametrize(("prompt_tokens", "max_tokens"), [(70, 1), (60, 10)])
def test_past_the_kv_cache_the_limit_that_is_named_fits(prompt_tokens, max_tokens):
    capacity = Capacity(16, {PoolId(TARGET, attention_spec(None)): 4}, {TARGET: 32}, 8)
    workers = [worker_info("decode", "decode", capacity)]

    def build(prompt_tokens, max_tokens):
        request = GenerationRequest(prompts=[[0]], max_tokens=max_tokens)
        return worker_request([0] * prompt_tokens, request, workers, GenerationDefaults())

    with pytest.raises(ApiError, match="KV cache") as caught:
        build(prompt_tokens, max_tokens)
    assert limit_and_asked(str(caught.value)) == (65, prompt_tokens + max_tokens)
    build(65 - max_tokens, max_tokens)


@pytest.mark.parametrize(
    ("name", "value", "place"),
    [("json_schema", {}, "json"), ("ebnf", 'root ::= "a"', "grammar"), ("regex", "a+", "regex")],
)
def test_another_servers_field_for_a_structure_is_told_where_it_belongs(api, name, value, place):
    status, answer = api.call(COMPLETIONS, {"prompt": "a", name: value})
    assert status == 400 and f"structured_outputs.{place}" in answer["error"]["message"]


def test_too_many_choices_are_not_taken_for_too_long_a_history(api):
    status, answer = api.call(COMPLETIONS, {"prompt": "a", "n": 16, "max_tokens": 200})
    assert status == 400 and "room for 16 choices of 47 tokens" in answer["error"]["message"]
