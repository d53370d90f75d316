"""What a template is given of a client's messages and tools, and what is added if it drops them."""

import json

import pytest

from cluster.api.openai.messages import ChatMessage
from cluster.api.openai.tokenizing import TokenizeChat
from cluster.api.protocol.bounded_json import MAX_COMPOSITES
from cluster.api.protocol.errors import ApiError
from cluster.api.tokenization.tokenizer import Tokenizer
from tests.support.chat_tokenizers import STYLES, chat_text, chat_tokenizer

QUESTION = {"role": "user", "content": "Weather?"}
TOOL = {"type": "function", "function": {"name": "weather", "description": "Today's"}}
TOLD = (
    'You can call these functions:\n{"name": "weather", "description": "Today\'s"}\n\n'
    'Call one in this form:\n{"name": "NAME", "parameters": ARGUMENTS}'
)
PLAIN = "{% for m in messages %}({{ m.role }}){{ m.content }}{% endfor %}"
# As Gemma's: no system, and the other two roles in turn.
STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}({{ m.role }}){{ m.content }}"
    "{% endfor %}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    chat_tokenizer("bytes", STYLES["chatml"]).save_pretrained(folder)
    return folder


def calling(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def for_template(message):
    return TokenizeChat.parse({"messages": [message]}).messages[0].for_template()


CITY = {"city": "Rome"}
HISTORY = [QUESTION, calling(json.dumps(CITY)), {"role": "tool", "content": "Sunny"}]
CALL = '{"name": "weather", "parameters": {"city": "Rome"}}'


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (CITY, CITY),
        (json.dumps(CITY), CITY),
        (json.dumps(json.dumps(CITY)), CITY),
        (json.dumps(json.dumps(json.dumps(CITY))), CITY),
        (json.dumps({"city": json.dumps(CITY)}), {"city": json.dumps(CITY)}),
        *((nothing, {}) for nothing in ("", " ", "null", '""')),
        *((text, text) for text in ('{"city', '"Rome"', '"Ro', "[1]")),
    ],
)
def test_the_arguments_of_an_earlier_call_are_the_object(arguments, expected):
    assert for_template(calling(arguments))["tool_calls"][0]["function"]["arguments"] == expected


def test_brackets_count_however_they_are_encoded():
    hidden = '"' + "\\u005b" * (MAX_COMPOSITES + 1) + '"'
    with pytest.raises(ApiError, match="brackets"):
        for_template(calling(hidden))


@pytest.mark.parametrize(
    ("sent", "given"),
    [
        ('{"type": "function", "function": {"name": "f"}}', None),
        ('{"function": {"strict": true, "parameters": {}, "name": "f"}, "type": "function"}', None),
        (
            '{"function": {"x": 1, "description": null, "name": "f"}}',
            '{"type": "function", "function": {"x": 1, "name": "f"}}',
        ),
    ],
)
def test_a_template_gets_a_tool_as_it_was_sent(folder, sent, given):
    tokenizer = Tokenizer(folder, "{{ tools[0] | tojson if tools }}")
    assert chat_text(tokenizer, [QUESTION], tools=[json.loads(sent)]) == (given or sent)


@pytest.mark.parametrize("choice", ["required", TOOL])
@pytest.mark.parametrize(
    ("template", "system", "expected"),
    [
        (PLAIN, None, f"(system){TOLD}(user)Weather?"),
        (PLAIN, "Be brief", f"(system)Be brief\n\n{TOLD}(user)Weather?"),
        ("{# tools #}" + PLAIN, None, f"(system){TOLD}(user)Weather?"),
        (STRICT, None, f"(user){TOLD}\n\nWeather?"),
        ("{{ tools[0].function.name if tools }}" + PLAIN, None, "weather(user)Weather?"),
    ],
)
def test_tools_that_a_template_would_drop_are_in_the_prompt(
    folder, choice, template, system, expected
):
    messages = [{"role": "system", "content": system}, QUESTION] if system else [QUESTION]
    text = chat_text(Tokenizer(folder, template), messages, tools=[TOOL], tool_choice=choice)
    assert text == expected


def test_tools_that_may_not_be_called_are_not_added(folder):
    text = chat_text(Tokenizer(folder, PLAIN), [QUESTION], tools=[TOOL], tool_choice="none")
    assert text == "(user)Weather?"


def test_the_form_that_is_told_is_the_parsers(folder):
    text = chat_text(Tokenizer(folder, PLAIN, "hermes"), HISTORY, tools=[TOOL])
    assert '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>(user)' in text
    assert '(assistant)<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}' in text


@pytest.mark.parametrize(
    ("template", "results"),
    [
        (PLAIN, "(tool)Sunny(tool)Warm(user)So?"),
        (STRICT, "(user)The function returned:\nSunny\n\nThe function returned:\nWarm\n\nSo?"),
    ],
)
def test_calls_and_results_that_a_template_would_drop_are_kept(folder, template, results):
    messages = [*HISTORY, {"role": "tool", "content": "Warm"}, {"role": "user", "content": "So?"}]
    assert (
        chat_text(Tokenizer(folder, template), messages)
        == f"(user)Weather?(assistant){CALL}{results}"
    )


@pytest.mark.parametrize("call", [1, None, {"function": 1}, {"function": {"name": 1}}])
def test_a_call_of_no_known_form_is_left_out(folder, call):
    messages = [{"role": "assistant", "tool_calls": [call]}]
    assert chat_text(Tokenizer(folder, PLAIN), messages) == "(assistant)"


@pytest.mark.parametrize(
    ("part", "reasoning"),
    [
        ({"type": "thinking", "thinking": "Hm", "signature": "abc"}, "Hm"),
        ({"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}], "closed": True}, "Hm"),
        ({"type": "reasoning", "text": "Hm"}, "Hm"),
        ({"type": "reasoning", "reasoning": "Hm"}, "Hm"),
        ({"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]}, "Hm"),
        ({"type": "reasoning", "summary": [], "encrypted_content": "abc"}, None),
        ({"type": "redacted_thinking", "data": "abc"}, None),
    ],
)
def test_a_part_of_reasoning_is_the_messages_reasoning(part, reasoning):
    message = for_template({"role": "assistant", "content": [part, {"type": "text", "text": "No"}]})
    assert (message["content"], message.get("reasoning_content")) == ("No", reasoning)


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [{"type": "output_text", "text": "No", "annotations": []}]},
        {"content": [{"type": "input_text", "text": "No"}]},
        {"content": [{"type": "refusal", "refusal": "No"}]},
        {"content": None, "refusal": "No"},
        {"content": ["No"]},
    ],
)
def test_other_forms_of_an_assistants_text(fields):
    assert for_template({"role": "assistant", **fields})["content"] == "No"


@pytest.mark.parametrize("is_repeated", [False, True])
@pytest.mark.parametrize(("kind", "key"), [("tool_use", "input"), ("tool_call", "args")])
def test_a_call_among_the_parts_is_one_call(kind, key, is_repeated):
    message = calling(json.dumps(CITY)) if is_repeated else {"role": "assistant"}
    message["content"] = [{"type": kind, "id": "1", "name": "weather", key: CITY}]
    assert for_template(message) == calling(CITY) | {"content": ""}


@pytest.mark.parametrize(
    ("role", "part", "words"),
    [
        ("user", {"type": "image_url", "image_url": {"url": "data:,"}}, "no images"),
        ("assistant", {"type": "audio"}, "no images, audio"),
        ("user", {"type": "thinking", "thinking": "Hm"}, "only an assistant"),
        ("tool", {"type": "tool_use", "name": "f"}, "only an assistant"),
        ("assistant", {"type": "thinking", "thinking": 1}, "thinking"),
        ("assistant", {"type": []}, "expected tags"),
    ],
)
def test_a_part_that_cannot_be_honoured_is_refused(role, part, words):
    with pytest.raises(ApiError, match=words) as refusal:
        for_template({"role": role, "content": [part]})
    assert (refusal.value.status, refusal.value.param) == (400, "messages")


@pytest.mark.parametrize(
    "part",
    [
        {"type": "function_call", "id": "x", "call_id": "1", "name": "f", "arguments": '{"a": 1}'},
        {"type": "tool-call", "toolCallId": "1", "toolName": "f", "input": {"a": 1}},
        {"type": "server_tool_use", "id": "1", "name": "f", "input": '{"a": 1}'},
    ],
)
def test_other_sdks_words_for_a_call_and_a_thought(part):
    parts = [{"type": "reasoning_content", "reasoning_content": "Hm."}, part]
    message = ChatMessage.model_validate({"role": "assistant", "content": parts}).for_template()
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    assert (message["reasoning_content"], message["tool_calls"]) == ("Hm.", [call])
