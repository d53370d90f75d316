"""Each family's calls and reasoning, read from what its model writes."""

import random

import pytest

from cluster.api.parsers.tool_calls.registry import tool_call_format_of
from tests.support.call_families import (
    EVERY_TEMPLATE,
    PLAIN,
    TAGGED,
    TAGS,
    message_of,
    random_answer,
    tools,
)
from tests.support.call_templates import FAMILIES


@EVERY_TEMPLATE
def test_what_a_template_writes_is_read_back(model_of, family, published):
    model = model_of(family, published)
    for seed in range(40 if published else 12):
        expected = random_answer(random.Random(seed), model, [*PLAIN, *TAGS, *model.control])
        if published == "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B" and expected.calls:
            expected = expected._replace(content="")  # which it writes as a later turn
        if published == "Kimi-K2-Thinking" and not expected.calls:
            expected = expected._replace(reasoning="")  # which it writes only before calls
        prompt, output = model.written(message_of(*expected[:3]), tools=tools())
        answer = model.answer(output, prompt, tools=tools())
        assert repr(answer) == repr(expected), seed  # for which `True` is not 1
        first = model.answer(output, prompt, tools=tools(), parallel_tool_calls=False)
        assert first == expected._replace(calls=expected.calls[:1]), seed


@pytest.mark.parametrize("family", TAGGED)
def test_a_marker_token_inside_a_string_is_a_part_of_it(model_of, family):
    model = model_of(family)
    for marker in FAMILIES[family].style.unflagged:
        calls = [("save", {"text": f"a{marker}b"})]
        prompt, output = model.written(message_of("Hm.", calls=calls), tools=tools())
        as_tokens = model.tokens(model.tokenizer.decode(output, False))
        assert as_tokens != output
        assert model.answer(as_tokens, prompt, tools=tools()).calls == calls


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"granite 3", "granite 4"}))
def test_a_call_that_a_model_quotes_in_ordinary_tokens_stays_text(model_of, family):
    model = model_of(family)
    _, output = model.written(message_of(calls=[("save", {"text": "a"})]), tools=tools())
    quoted = "Quote: " + model.tokenizer.decode(output, False).rpartition("</think>")[2]
    prompt, output = model.written(message_of("Hm.", "So"), tools=tools())
    output += model.spelt(quoted)
    assert model.answer(output, prompt, tools=tools())[1:] == ("So" + quoted, [], "stop")
    assert model.may_write(output, prompt, tools=tools(strict=True))


@pytest.mark.parametrize("family", ["kimi", *TAGGED])
def test_a_call_ends_a_thought_and_a_mention_of_its_marker_does_not(model_of, family):
    model, calls = model_of(family), [("save.all", {})]
    prompt, output = model.written(message_of("Hm.", calls=calls), tools=tools())
    (closing,) = model.tokens("</think>")
    unclosed = [token for token in output if token != closing]
    assert model.answer(unclosed, prompt, tools=tools()) == ("Hm.", "", calls, "tool_calls")
    opening = tool_call_format_of("auto", model.tokenizer.chat_template).syntax.opening
    mention = f" Use {opening} now."
    at = output.index(*model.tokens(".")) + 1
    output[at:at] = model.tokens(mention)
    assert model.answer(output, prompt, tools=tools())[:3] == ("Hm." + mention, "", calls)


def test_the_space_after_a_thought_that_the_prompt_closed_is_no_content(model_of):
    assert model_of("glm 4.5").answer("\nYes", reasoning_effort="none")[:2] == ("", "Yes")


def test_granite_may_reason_after_a_sentence(model_of):
    model = model_of("granite 4", reasoning_parser="granite")
    output = "Here is my thought process:\nHm.\n\nHere is my response:\n\nyes"
    assert model.answer(output)[:2] == ("Hm.", "yes")
    assert model.may_write(output, guided_choice=["yes"])


def test_harmony_with_one_of_its_parsers_turned_off(model_of):
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"
    call = thought + "commentary to=functions.save.all<|message|>{}"
    model = model_of("harmony", reasoning_parser="none")
    assert model.answer(call, tools=tools())[:3] == ("", "Hm.", [("save.all", {})])
    model, fields = model_of("harmony", tool_call_parser="none"), {"tool_choice": "required"}
    call = thought + 'final<|message|>{"name": "save.all", "parameters": {}}'
    assert model.may_write(call, tools=tools(), **fields)
    assert model.answer(call, tools=tools(), **fields)[:3] == ("Hm.", "", [("save.all", {})])


@pytest.mark.parametrize(
    "tag", ["<tool_call>\n", "</parameter>\n", "</function>\n", "</tool_call>\n<tool_call>\n"]
)
def test_qwen_may_leave_out_a_tag(model_of, tag):
    model = model_of("qwen")
    calls = [("save", {"text": "a\n<parameter=text>\n<parameter=b>", "count": 1})] * 2
    prompt, output = model.written(message_of("Hm.", "So:", calls), tools=tools())
    output = model.tokenizer.decode(output, False).replace(tag, "")
    assert model.answer(output, prompt, tools=tools()) == ("Hm.", "So:", calls, "tool_calls")


def test_a_quoted_function_does_not_take_the_closing_token_of_a_later_call(model_of):
    model, quoted = model_of("qwen"), "<function=save>\n</function> is what it said."
    for opening in "<tool_call>\n", "":
        output = f"</think>{quoted}\n{opening}<function=save.all>\n</function>\n</tool_call>"
        assert model.answer(output, tools=tools())[1:3] == (quoted, [("save.all", {})])


@pytest.mark.parametrize(
    ("output", "content", "calls"),
    [
        ("commentary to=functions.save.all\njson<|message|>{}", "", [("save.all", {})]),
        ("commentary to=functions.save.all commentary<|message|>{}", "", [("save.all", {})]),
        ("commentary to=<|constrain|>functions.save.all<|message|>{}", "", [("save.all", {})]),
        ("final It is 3.", "It is 3.", []),
        ("final <|constrain|>js", "", []),
    ],
)
def test_harmonys_header_may_be_malformed(model_of, output, content, calls):
    answer = model_of("harmony").answer("<|channel|>" + output, tools=tools())
    assert answer[:3] == ("", content, calls)
