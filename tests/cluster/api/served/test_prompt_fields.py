"""What the API does with a prompt besides continuing it, and its defaults."""

import json
import shutil

import openai
import pytest

from tests.support.api import CHAT, COMPLETIONS, LocalServer, cached_tokens
from tests.support.models import BOS, CONTEXT, VOCAB_SIZE, prompt_of
from tests.support.reference import assert_same

HELLO = [{"role": "user", "content": "Hello"}]
TEMPLATE = "{% for m in messages %}<{{ m.content }}>\n{% endfor %}"
DEFAULTS = {"temperature": 0, "repetition_penalty": 5, "top_k": None, "max_new_tokens": 7}


@pytest.fixture(scope="module")
def api(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("neo-24"), tmp_path_factory.mktemp("model") / "neo")
    (folder / "generation_config.json").write_text(json.dumps(DEFAULTS))
    config = {"served_model_name": ["first", "second"], "chat_template": TEMPLATE}
    server = LocalServer(str(folder), config)
    yield server
    server.close()


def first_choice(api, prompt, **fields):
    return api.complete(prompt, repetition_penalty=1, **fields)["choices"][0]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_an_echo_has_every_logprob_also_of_a_cached_prompt(api, max_tokens):
    prompts = [prompt_of(70), prompt_of(2), prompt_of(1)]
    for _ in range(2):
        fields = {"echo": True, "logprobs": 2, "max_tokens": max_tokens, "n": 2}
        answer = api.complete(prompts, repetition_penalty=1, **fields)
        assert cached_tokens(answer) == 0
        for index, choice in enumerate(answer["choices"]):
            first, *tokens = prompts[index // 2] + choice["token_ids"]
            logprobs, top = (choice["logprobs"][key] for key in ("token_logprobs", "top_logprobs"))
            assert logprobs[0] is top[0] is None and len(top) == 1 + len(tokens)
            if tokens:
                assert_same(api.model, [first], tokens, logprobs[1:], greedy=False)
    api.wait_until_clean()


def test_an_echo_is_the_same_streamed_and_its_offsets_find_its_tokens(api):
    client = openai.OpenAI(base_url=f"{api.url}/v1", api_key="none")
    fields = {"model": "first", "prompt": "né à b", "echo": True, "logprobs": 0, "max_tokens": 2}
    fields["logit_bias"] = {"33": 100}
    (whole,) = client.completions.create(**fields).choices
    parts = [chunk.choices[0] for chunk in client.completions.create(**fields, stream=True)]
    assert whole.text == "".join(part.text for part in parts) == "né à b!!"
    assert whole.logprobs.tokens == [token for part in parts for token in part.logprobs.tokens]
    assert whole.logprobs.text_offset == [0, 0, 1, 1, 2, 3, 3, 4, 5, 6, 7]
    assert first_choice(api, [*b"ids"], echo=True, logprobs=None, max_tokens=0)["text"] == "ids"


def test_prompt_logprobs_have_the_form_of_vllms(api):
    chat = api.call(CHAT, {"messages": HELLO, "prompt_logprobs": 1, "max_tokens": 1})[1]
    first, *tokens = b"<Hello>\n"
    completion = first_choice(api, [first, *tokens], prompt_logprobs=1)
    for nothing, *entries in chat["prompt_logprobs"], completion["prompt_logprobs"]:
        own = [entry[str(token)] for entry, token in zip(entries, tokens, strict=True)]
        assert_same(api.model, [first], tokens, [entry["logprob"] for entry in own], greedy=False)
        assert nothing is None and own[0]["decoded_token"] == "H"
        assert all(min(other["rank"] for other in entry.values()) == 1 for entry in entries)


@pytest.mark.parametrize(
    ("prompt", "keep", "kept"),
    [
        ([1, 2, 3], 2, [2, 3]),
        ("abc", 9, [BOS, *b"abc"]),
        ("abc", 3, [BOS, *b"bc"]),
        ("abc", 1, [BOS]),
        ("x" * 10**6 + "é", -1, [BOS, *b"x" * (CONTEXT - 5), *"é".encode()]),
    ],
    ids=range(5),
)
def test_truncation_keeps_the_end_and_the_bos(api, prompt, keep, kept):
    choice = first_choice(api, prompt, truncate_prompt_tokens=keep, max_tokens=2)
    assert choice["prompt_token_ids"] == kept


def test_tokenize_and_detokenize(api):
    status, answer = api.call("/tokenize", {"prompt": "a b", "return_token_strs": True})
    pieces = ["<s>", "a", "Ġ", "b"]
    expected = {
        "count": 4,
        "max_model_len": CONTEXT,
        "tokens": [BOS, *b"a b"],
        "token_strs": pieces,
    }
    assert (status, answer) == (200, expected)
    assert api.call("/tokenize", {"messages": HELLO})[1]["tokens"] == [*b"<Hello>\n"]
    assert api.call("/tokenize", {"prompt": "a" * 9 * CONTEXT})[1]["count"] == 9 * CONTEXT + 1
    assert api.call("/detokenize", {"tokens": answer["tokens"]}) == (200, {"prompt": "<s>a b"})


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "\ud800"}, "prompt"),
        ("/tokenize", {"messages": HELLO, "documents": [{}]}, "documents"),
        ("/detokenize", {"tokens": [VOCAB_SIZE]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        (CHAT, {"messages": HELLO, "echo": True}, "echo"),
        (CHAT, {"messages": HELLO, "chat_template": "{{ 1 }}"}, "chat_template"),
        (COMPLETIONS, {"prompt": "a", "prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        (COMPLETIONS, {"prompt": "a" * 500, "echo": True, "logprobs": 20, "n": 128}, "echo"),
        (COMPLETIONS, {"prompt": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        (COMPLETIONS, {"prompt": "a", "truncate_prompt_tokens": 513}, "truncate_prompt_tokens"),
        (COMPLETIONS, {"prompt": "a", "priority": 2**63}, "priority"),
    ],
)
def test_a_bad_field_is_named(api, path, body, param):
    status, answer = api.call(path, body)
    assert (status, answer["error"]["param"]) == (400, param)


def test_the_generation_config_fills_in_what_a_request_leaves_out(api):
    def tokens(**fields):
        body = {"messages": HELLO, "ignore_eos": True, "return_token_ids": True} | fields
        return api.call(CHAT, body)[1]["choices"][0]["token_ids"]

    assert tokens(temperature=None) == tokens(temperature=0, repetition_penalty=5, max_tokens=7)
    assert tokens(repetition_penalty=0.2) != tokens()
    assert len(tokens(max_tokens=9)) == len(tokens(min_tokens=9)) == 9


def test_every_name_is_served_and_answers_give_the_first(api):
    assert [card["id"] for card in api.call("/v1/models")[1]["data"]] == ["first", "second"]
    assert api.complete("a", model="second")["model"] == "first"
    assert api.call(COMPLETIONS, {"prompt": "a", "model": "third"})[0] == 404
