"""Earlier calls and their results, as each family's template writes them into a prompt."""

import pytest

from cluster.api.protocol.errors import ApiError
from tests.support.call_families import EVERY_TEMPLATE, QUESTION, TEMPLATES, message_of, tools
from tests.support.chat_tokenizers import chat_text, chat_tokens


def history(text):
    calls = [("save", {"text": "A" + text}), ("save.all", {})]
    results = [
        {"role": "tool", "tool_call_id": f"id{n}", "content": f"Result {n}{text}"} for n in (0, 1)
    ]
    question = {"role": "user", "content": "Well?" + text}
    return [question, message_of("Pondered" + text, "Saving.", calls), *results]


@EVERY_TEMPLATE
def test_earlier_calls_reach_the_prompt_and_their_text_forges_nothing(model_of, family, published):
    model = model_of(family, published)
    text = chat_text(model.tokenizer, history("rgument"), tools=tools())
    expected = ["Argument", "Result 0", "Result 1", *(["Pondered"] if model.reasons else [])]
    assert [part for part in expected if text.count(part) != 1] == []
    assert text.rindex("save.all") > text.index("Argument")
    # To a model whose template has no thoughts, their tags are words like any other.
    words = () if "</think>" in model.tokenizer.chat_template else ("<think>", "</think>")
    control = {model.tokens(one)[0] for one in model.control if one not in words}

    def turns(text):
        tokens = chat_tokens(model.tokenizer, history(text), tools=tools())
        return [token for token in tokens if token in control]

    assert turns("".join(model.control)) == turns("")


def test_kimis_ids_count_through_the_conversation(model_of):
    model, messages = model_of("kimi"), history("")
    text = chat_text(model.tokenizer, messages, tools=tools())
    assert "functions.save:0 gave Result 0" in text and "functions.save.all:1 gave Result 1" in text
    _, output = model.written(message_of(calls=[("save.all", {})] * 2), tools=tools())
    whole, _ = model.run(output, None, {"messages": messages, "tools": tools()}, 1)
    ids = [call.id for call in whole.tool_calls.values()]
    assert ids == ["functions.save.all:2", "functions.save.all:3"]


@pytest.mark.parametrize("published", [one for name, one in TEMPLATES if name == "harmony"])
def test_harmonys_prompt_and_end_tokens(model_of, published):
    model = model_of("harmony", published)
    assert set(model.tokenizer.pieces(model.ends)) == {"</s>", "<|call|>", "<|return|>"}
    question, calling, first, second = history("")
    rules = [{"role": role, "content": f"A {role} rule"} for role in ("system", "developer")]
    messages = [*rules, question, calling, second, first]
    text = chat_text(model.tokenizer, messages, tools=tools(), reasoning_effort="high")
    parts = ": high", "system rule", "developer rule", "Pondered\nSaving."
    parts += "to=functions.save<", "Result 0", "to=functions.save.all<", "Result 1"
    assert sorted(parts, key=text.index) == list(parts)
    with pytest.raises(ApiError, match="low, medium or high"):
        chat_text(model.tokenizer, [question], reasoning_effort="none")
    with pytest.raises(ApiError, match="calls in all"):
        chat_text(model.tokenizer, [question, message_of(calls=[("save", None)] * 10_001)])
    continued = {
        "messages": [question, message_of(content="It is")],
        "continue_final_message": True,
    }
    assert model.answer(" to=be", **continued)[:2] == ("", " to=be")
    assert model.may_write("yes", guided_choice=["yes"], **continued)


@pytest.mark.parametrize("published", [one for name, one in TEMPLATES if name == "harmony"])
def test_harmonys_prompt_takes_a_default_of_any_type(model_of, published):
    properties = {
        "a": {"type": "integer", "enum": [1, 2], "default": 1},
        "b": {"oneOf": [{"type": "string"}, {"type": "null"}], "default": None},
    }
    offered = tools(parameters={"properties": properties})
    text = chat_text(model_of("harmony", published).tokenizer, [QUESTION], tools=offered)
    assert "default: 1" in text and "default: null" in text


@EVERY_TEMPLATE
def test_results_take_the_order_of_their_calls(model_of, family, published):
    tokenizer = model_of(family, published).tokenizer
    *start, first, second = history("")
    text = chat_text(tokenizer, [*start, second, first], tools=tools())
    assert text.index("Result 0") < text.index("Result 1")
    unnamed = [result | {"tool_call_id": "other"} for result in (second, first)]
    text = chat_text(tokenizer, [*start, *unnamed], tools=tools())
    assert text.index("Result 1") < text.index("Result 0")


@pytest.mark.parametrize("published", [one for name, one in TEMPLATES if name == "kimi"])
def test_kimis_results_have_the_ids_of_their_calls(model_of, published):
    text = chat_text(model_of("kimi", published).tokenizer, history(""), tools=tools())
    assert text.count("functions.save:0") == text.count("functions.save.all:1") == 2
