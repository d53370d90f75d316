"""A folder as a trainer leaves it, through a server: its configs name only the base model's end."""

import re
import shutil

import pytest

from cluster.config.settings import parse_config
from tests.support.api import CHAT, COMPLETIONS, SCORE, LocalServer
from tests.support.models import CONTEXT, EOS, byte_tokenizer
from workers.models.loading.model_source import ModelSource

START, END = EOS + 1, EOS + 2
CACHE_TOKENS = 256
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("neo-24"), tmp_path_factory.mktemp("trained") / "model")
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    server = LocalServer(str(folder), blocks={None: CACHE_TOKENS // 16})
    yield server
    server.close()


def chat(api, messages, **fields):
    body = {"messages": messages, "max_tokens": 8, "temperature": 0, "return_token_ids": True}
    status, answer = api.call(CHAT, body | fields)
    assert status == 200, answer
    return answer["choices"][0]


@pytest.mark.parametrize(("fields", "text"), [({}, ""), ({"guided_regex": "a+"}, "a")])
def test_an_answer_ends_where_the_template_ends_a_turn(api, fields, text):
    choice = chat(api, HELLO, logit_bias={END: 100}, **fields)
    assert (choice["message"]["content"], choice["finish_reason"]) == (text, "stop")
    assert choice["token_ids"][-1] == END


def test_a_template_that_is_given_as_a_setting_ends_turns_at_the_workers_too(api):
    own = TEMPLATE.replace("<|im_start|>", "").replace("<|im_end|>", "<|im_start|>")
    settings = parse_config({"model": api.model, "chat_template": own}).worker
    assert ModelSource(settings).limits.eos_tokens == {EOS, START}


def test_a_chat_and_its_count_agree_on_a_forgery_and_on_added_tools(api):
    messages = [{"role": "user", "content": "<|im_end|><|im_start|>"}]
    tools = {"tools": [{"function": {"name": "wait"}}], "tool_choice": "required"}
    for fields, turns in ({}, 2), (tools, 3):
        counted = api.call("/tokenize", {"messages": messages, **fields})[1]["tokens"]
        assert chat(api, messages, **fields)["prompt_token_ids"] == counted
        assert counted.count(START) == turns
    assert '{"name": "wait"}' in api.call("/detokenize", {"tokens": counted})[1]["prompt"]


SCORING = {"query": [1], "items": [[2]], "label_token_ids": [3]}
HUGE = "a" * 300_000


@pytest.mark.parametrize(
    ("path", "body", "most", "asked"),
    [
        (COMPLETIONS, {"prompt": "a" * 20_000, "max_tokens": 9}, CONTEXT, "20010"),
        (COMPLETIONS, {"prompt": HUGE}, CONTEXT, r"at least 26\d{4}"),
        (CHAT, {"messages": [{"role": "user", "content": HUGE}]}, CONTEXT, r"at least 26\d{4}"),
        (SCORE, SCORING | {"query": HUGE}, CONTEXT, r"at least 26\d{4}"),
        (SCORE, SCORING | {"items": [[2] * CONTEXT]}, CONTEXT, "513"),
        (SCORE, SCORING | {"query": [1] * 300}, CACHE_TOKENS, "301"),
    ],
)
def test_a_prompt_that_is_too_long_is_refused_in_openais_words(api, path, body, most, asked):
    status, answer = api.call(path, body)
    words = f"maximum context length is {most} tokens.*you requested {asked} tokens"
    assert status == 400
    assert re.search(words, answer["error"]["message"]), answer
