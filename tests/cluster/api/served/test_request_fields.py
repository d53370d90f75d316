"""What the fields of a request do to its answer, and the refusals of bad ones."""

import json
import re

import pytest

from tests.support.api import CHAT, COMPLETIONS
from tests.support.models import CONTEXT, EOS, prompt_of
from tests.support.spies import spy_on
from workers.runner.grammars.processes import ForkServer

MESSAGES = [{"role": "user", "content": "Hello"}]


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
    with spy_on(ForkServer, "fork") as fork:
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
