"""The grammars that enforce each family's calls."""

import random

import pytest

from cluster.api.protocol.errors import ApiError
from tests.support.call_families import (
    PARAMETERS,
    PLAIN,
    TEMPLATES,
    message_of,
    random_answer,
    tools,
)
from tests.support.call_templates import FAMILIES
from tests.support.schemas import accepts


@pytest.mark.parametrize(
    ("family", "published", "markers_are_tokens"),
    [(*one, True) for one in TEMPLATES] + [(name, None, False) for name in ("qwen", "glm 4.7")],
)
def test_a_grammar_allows_what_a_template_writes_and_no_call_that_breaks_its_schema(
    model_of, family, published, markers_are_tokens
):
    model = model_of(
        family, published, **({} if markers_are_tokens else {"markers_are_tokens": False})
    )
    required = {"tools": tools(), "tool_choice": "required"}
    named = required | {"tool_choice": {"function": {"name": "save"}}}
    strict, structured = {"tools": tools(strict=True)}, {"tools": tools(), "guided_choice": ["yes"]}

    def allows(fields, calls=(), content=""):
        message = message_of("Hm." if model.reasons else "", content, calls)
        prompt, output = model.written(message, tools=fields["tools"])
        return model.may_write(output, prompt, **fields)

    for seed in range(3):
        calls = random_answer(random.Random(seed), model, PLAIN, must_call=True).calls
        assert all(allows(fields, calls) for fields in (required, strict, structured)), seed
    good = ("save", {"text": "a"})
    assert allows(named, [good])
    assert not allows(named, [("save.all", {})])
    assert allows(strict, content="No call.") and not allows(required, content="No call.")
    assert allows(structured, content="yes") and not allows(structured, content="no")
    assert allows(strict, [("save.all", {"any": "thing", "n": [1]})])
    if family != "harmony":  # whose call ends its turn
        for fields in required, strict:
            assert not allows(fields | {"parallel_tool_calls": False}, [good, good])
    wrong = {"count": -6}, {"count": "x"}, {"size": "2"}, {"code": "d1"}, {"rows": [1]}, {"more": 1}
    for arguments in {}, *({"text": "a"} | one for one in wrong):
        for fields in required, strict:
            assert not allows(fields, [("save", arguments)]), arguments


def random_output(model, matcher, rng):
    """Any tokens that the grammar allows, with a liking for those that close something."""
    closing = model.tokens('"]}\n') + [model.tokens(one)[0] for one in model.control]
    tags = [model.tokens(tag) for tag in ("\n</parameter>", "</parameter>")]
    matcher, output = matcher.deep_copy(), []
    while not matcher.is_accepting():
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        choices = [[rng.choice(allowed)]] * 2 + [[one] for one in closing if one in allowed]
        choices += [tag for tag in tags if matcher.validate_tokens(tag) == len(tag)]
        output += (chosen := rng.choice(choices))
        assert matcher.consume_tokens(chosen), model.tokenizer.decode(output, False)
    return output


@pytest.mark.parametrize("family", FAMILIES)
def test_whatever_a_grammar_allows_is_read_as_a_valid_call(model_of, family):
    model, rng = model_of(family), random.Random(0)
    fields = {"tools": tools()[:1], "tool_choice": "required"}
    matcher = model.matcher(**fields)
    for _ in range(5):
        output = random_output(model, matcher, rng)
        answer = model.answer(output, **fields)
        assert (answer.content, answer.finish) == ("", "tool_calls")
        assert model.violation(output, **fields) == ""


@pytest.mark.parametrize("family", ["qwen", "glm 4.7"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"minLength": 2, "maxLength": 3}, ["ab", "a\nb"], ["a", "abcd"]),
        ({"pattern": "^a|b/$"}, ["ax", "xb/"], ["xa", "b/x"]),
        ({"format": "date-time"}, ["2026-02-28T23:59:01Z"], ["2026-02-30T00:00:00Z"]),
        ({"format": "duration"}, ["P1DT2H", "P3W"], ["P"]),
        ({"format": "email"}, ["a.b@c.de"], ["a@"]),
        ({"format": "ipv4"}, ["10.0.0.255"], ["10.0.0.256"]),
        ({"format": "ipv6"}, ["::", "fe80::1", "1:2:3:4:5:6:7:8"], ["1::2::3"]),
        ({"format": "uri"}, ["a://b/c?d=%20"], ["a b"]),
        ({"format": "uuid"}, ["0" * 8 + "-abcd" * 3 + "-" + "F" * 12], ["0"]),
        ({"enum": ["", "a", "a\nb"]}, ["", "a", "a\nb"], ["b"]),
    ],
)
def test_a_grammar_limits_a_string_that_has_no_quotes(model_of, family, schema, good, bad):
    model = model_of(family)
    offered = tools(parameters={"properties": {"a": {"type": "string"} | schema}})
    matcher = model.matcher(tools=offered, tool_choice="required")
    for text in good + bad:
        _, output = model.written(message_of("Hm.", calls=[("save", {"a": text})]), tools=offered)
        assert accepts(matcher, output) == (text in good), text


def test_a_grammar_follows_unions_and_unlisted_arguments(model_of):
    model, number = model_of("minimax"), {"type": "integer"}
    listed = {"properties": {"a": {"const": 1}}, "additionalProperties": number}
    offered = tools(parameters={"anyOf": [listed, {"const": {"b": "x"}}]})
    matcher = model.matcher(tools=offered, tool_choice="required")
    good, bad = [{}, {"a": 1, "ab": 2, "c": 3}, {"b": "x"}], [{"a": 2}, {"c": "x"}]
    for arguments in good + bad:
        _, output = model.written(message_of("Hm.", calls=[("save", arguments)]), tools=offered)
        assert accepts(matcher, output) == (arguments in good), arguments
    impossible = tools(parameters={"properties": {"a": False}, "required": ["a"]})
    with pytest.raises(ApiError, match="parameters of save"):
        model.matcher(tools=impossible, tool_choice="required")
    repeated = {f"a{number}": {"$ref": "#/$defs/large"} for number in range(300)}
    large = {"properties": repeated, "$defs": {"large": {"enum": ["a" * 50_000]}}}
    with pytest.raises(ApiError, match="same large definitions"):
        model.matcher(tools=tools(parameters=large), tool_choice="required")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stop_inside_an_enforced_call_is_an_error(model_of, family):
    model = model_of(family)
    calls = [("save", {"text": "a;b"})]
    prompt, output = model.written(message_of("Hm;", calls=calls), tools=tools())
    assert "not whole JSON" in model.violation(output, prompt, tools=tools(strict=True), stop=";")
    # These stops only begin to match, at the end of each marker.
    assert model.answer(output, prompt, tools=tools(), stop=[">;", "|>;"]).calls == calls


def test_a_stop_may_begin_inside_a_marker(model_of):
    answer = model_of("glm 4.7").answer("</think>a<tool_call>save", tools=tools(), stop="_call>")
    assert answer == ("", "a<tool", [], "stop")


@pytest.mark.parametrize(
    ("family", "effort", "output"),
    [
        ("qwen", None, "Hm.\n</think>\n\nANSWER"),
        ("glm 4.5", None, "\n<think>Hm.</think>\nANSWER"),
        ("glm 4.7", None, "Hm.</think>ANSWER"),
        ("minimax", None, "Hm.\n</think>\n\nANSWER"),
        ("kimi", None, "<think>Hm.</think>ANSWER"),
        ("deepseek v3.1", "high", "Hm.</think>ANSWER"),
        ("granite 3", "high", "<think>Hm.</think><response>ANSWER</response>"),
        (
            "harmony",
            "low",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
            "<|channel|>final <|constrain|>json<|message|>ANSWER",
        ),
    ],
)
def test_a_schema_applies_after_the_reasoning(model_of, family, effort, output):
    model, value = model_of(family), '{"text": "</response>"}'
    fields = {"guided_json": PARAMETERS, "reasoning_effort": effort}
    good, bad = output.replace("ANSWER", value), output.replace("ANSWER", "{}")
    assert model.may_write(good, **fields) and not model.may_write(bad, **fields)
    assert model.answer(good, **fields) == ("Hm.", value, [], "stop")
    assert model.answer(good, reasoning_effort=effort) == ("Hm.", value, [], "stop")
