"""What a request asks of its answer holds: schemas, strict calls, stops and reasoning."""

import asyncio
import json
from itertools import product

import pytest
from llguidance import LLTokenizer

from cluster.api.grammars.json_schema.checks import first_violation
from cluster.api.openai.chat import ChatBody
from cluster.api.pipeline.constraints import constraints_of
from cluster.api.pipeline.output_processor import OutputProcessor
from cluster.api.pipeline.served_model import ServedModel
from cluster.config.settings import parse_config
from tests.support.models import EOS, byte_tokenizer
from tests.support.schemas import accepts, matcher_of
from workers.protocol.requests import Sample

HELLO = [{"role": "user", "content": "Hello"}]
ONE = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
TOOLS = [
    {"function": {"name": "f", "parameters": ONE, "strict": True}},
    {"function": {"name": "g", "parameters": ONE}},
]
TURNS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}{{ tools | length if tools }}"
)
HERMES_CALL = '<tool_call>\n{"name": "NAME", "arguments": VALUE}\n</tool_call>'
LLAMA_CALL = '{"name": "NAME", "parameters": VALUE}'
# What a template of each form has, which of that is one token, and a call.
FORMS = {
    "qwen": ("<tool_call> </think>", ["<tool_call>", "<think>", "</think>"], HERMES_CALL),
    "qwen, spelt out": ("<tool_call> </think>", [], HERMES_CALL),
    "llama": ('<|start_header_id|> "parameters"', ["<|python_tag|>"], LLAMA_CALL),
    "mistral": (
        "[TOOL_CALLS]",
        ["[TOOL_CALLS]"],
        '[TOOL_CALLS][{"name": "NAME", "arguments": VALUE}]',
    ),
    "later mistral": (
        "[TOOL_CALLS] [ARGS]",
        ["[TOOL_CALLS]", "[ARGS]"],
        "[TOOL_CALLS]NAME[ARGS]VALUE",
    ),
}


class Scripted:
    """The API's side of a model, whose words the test supplies."""

    def __init__(self, folder, form):
        words, markers, self._call = FORMS[form]
        self._tokenizer = tokenizer = byte_tokenizer()
        tokenizer.add_tokens(markers, special_tokens=True)
        tokenizer.add_tokens(["<row>"])
        tokenizer.chat_template = f"{{# {words} #}}{TURNS}"
        tokenizer.save_pretrained(folder)
        self.model = ServedModel(parse_config({"model": "any"}), folder)
        self._vocabulary = LLTokenizer(tokenizer.backend_tokenizer.to_str(), eos_token=EOS)

    def call(self, name, value):
        return self._call.replace("NAME", name).replace("VALUE", json.dumps(value))

    def tokens(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False)

    def request(self, fields):
        body = ChatBody.parse({"messages": HELLO} | fields)
        text = self._tokenizer.apply_chat_template(
            [message.for_template() for message in body.messages],
            tokenize=False,
            add_generation_prompt=not body.continue_final_message,
            continue_final_message=body.continue_final_message,
        )
        request, prompt = body.to_request(), self.tokens(text)
        return request, prompt, constraints_of(request, prompt, self.model)

    def grammar(self, **fields):
        _, _, constraints = self.request(fields)
        return constraints.grammar

    def may_write(self, text, **fields):
        grammar = self.grammar(**fields).text
        tokens = self.tokens(text) if isinstance(text, str) else text
        return accepts(matcher_of(grammar, self._vocabulary), tokens)

    def answer(self, text, **fields):
        """The message and any fault, which are the same token by token and all at once."""
        request, prompt, constraints = self.request(fields)
        results = []
        for at_once in 1, 10_000:
            choice = OutputProcessor(0, prompt, request, self.model, constraints)
            samples = list(
                map(Sample, [*(self.tokens(text) if isinstance(text, str) else text), EOS])
            )
            whole = choice.push([], None)
            while not choice.finish:
                now, samples = samples[:at_once], samples[at_once:]
                whole.extend(choice.push(now, None if samples else "stop"))
            calls = [call.arguments for call in whole.tool_calls.values()]
            violation = asyncio.run(first_violation(choice.checks()))
            results.append((whole.reasoning, whole.text, calls, violation))
        assert results[0] == results[1]
        return results[0]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    made = {}

    def of(form):
        if form not in made:
            made[form] = Scripted(tmp_path_factory.mktemp("form"), form)
        return made[form]

    return of


@pytest.mark.parametrize("form", FORMS)
def test_a_strict_call_fits_its_schema_once_it_has_begun(scripted, form):
    model = scripted(form)
    good, lax = model.call("f", {"a": 1}), model.call("g", {"b": None})
    lead = "So: <|python_tag|>" if form == "llama" else "So: "
    for text in "", "No call, <tool or {", '{"name": "Ada"}', good, lax, lead + good:
        assert model.may_write(text, tools=TOOLS), text
    assert model.answer(lead + good, tools=TOOLS) == ("", "So:", ['{"a": 1}'], "")
    assert model.may_write(good + good, tools=TOOLS) == (form != "llama")
    assert not model.may_write(good + good, tools=TOOLS, parallel_tool_calls=False)
    for arguments in {"a": 3}, {}, {"a": 1, "b": 1}:
        bad = model.call("f", arguments)
        for text in bad, lead + bad, list((lead + bad).encode()), good[:-5]:
            assert not model.may_write(text, tools=TOOLS), text
    assert "the call to f breaks `enum`" in model.answer(model.call("f", {"a": 3}), tools=TOOLS)[3]
    assert model.answer(lax, tools=TOOLS)[3] == ""
    assert model.grammar(tools=TOOLS[1:]) is None


@pytest.mark.parametrize("form", ["qwen", "qwen, spelt out"])
def test_a_strict_call_may_follow_a_thought(scripted, form):
    model, thought = scripted(form), "<think>Hm.</think>\n\n"
    assert model.may_write(thought + model.call("f", {"a": 1}), tools=TOOLS)
    assert model.may_write(thought + "No.", tools=TOOLS)
    assert not model.may_write(thought + model.call("f", {"a": 3}), tools=TOOLS)


@pytest.mark.parametrize("form", FORMS)
def test_arguments_in_a_string_come_as_the_object(scripted, form):
    model, arguments = scripted(form), json.dumps({"a": 'é"\n'}, ensure_ascii=False)
    for written, meant in (arguments, arguments), ("", "{}"), (None, "{}"), ("a", '"a"'):
        assert model.answer(model.call("g", written), tools=TOOLS)[2] == [meant]
    assert model.answer(model.call("g", '{"a": 1;}'), tools=TOOLS, stop=";")[2] == ['{"a": 1']


def test_arguments_in_a_string_may_come_before_the_name(scripted):
    text = '<tool_call>{"arguments": "{\\"a\\": 1}", "name": "f"}</tool_call>'
    assert scripted("qwen").answer(text, tools=TOOLS) == ("", "", ['{"a": 1}'], "")


@pytest.mark.parametrize("form", ["qwen", "qwen, spelt out"])
def test_stops_apply_to_the_answer_and_not_to_the_reasoning(scripted, form):
    model, text = scripted(form), "\n<think>\nOne.\nTwo.\n</think>\n\nYes. No.\nMore"
    assert model.answer(text, stop=".")[:2] == ("One.\nTwo.", "Yes")
    assert model.answer(text, stop="\n")[:2] == ("One.\nTwo.", "Yes. No.")
    assert model.answer("Yes. <think>", stop=".")[:2] == ("", "Yes")


def continuing(text, role="assistant", after="Hello"):
    messages = [{"role": "user", "content": after}, {"role": role, "content": text}]
    return {"messages": messages, "continue_final_message": True}


@pytest.mark.parametrize("form", ["qwen", "qwen, spelt out"])
def test_an_open_thought_is_continued_as_reasoning(scripted, form):
    model, rest = scripted(form), " so on.</think>\n\nyes"
    for start in "<think>\nIce is water, and", "<think>" + "and " * 500 + "and":
        assert model.answer(rest, **continuing(start))[:2] == (" so on.", "yes")
        assert model.may_write(rest, guided_choice=["yes"], **continuing(start))
        assert not model.may_write("yes", guided_choice=["yes"], **continuing(start))
    for fields in (
        continuing("<think>a</think>b"),
        continuing("The tag is <think>"),
        continuing("<think>", role="user"),
        {"messages": [{"role": "user", "content": "<think> and"}]},
        continuing("Well,", after="<think>"),
    ):
        assert model.answer("yes", **fields)[:2] == ("", "yes")
        assert model.may_write("yes", guided_choice=["yes"], **fields)
        assert not model.may_write(rest, guided_choice=["yes"], **fields)


def test_a_choice_that_spells_the_marker_is_no_thought(scripted):
    assert scripted("qwen").answer("<think>", guided_choice=["<think>"])[:2] == ("", "<think>")


@pytest.mark.parametrize("text", ["<think> tag", "<think>a</think>b"])
def test_nor_is_one_that_goes_on_after_it(scripted, text):
    assert scripted("qwen").answer([*text.encode()], guided_choice=[text])[:2] == ("", text)


def test_a_thought_ends_where_its_grammar_says_and_not_at_the_markers_letters(scripted):
    model, fields = scripted("qwen"), {"guided_choice": ["yes"]}
    tokens = [*model.tokens("<think>"), *b"Copy: </think> ok", *model.tokens("<think></think>yes")]
    assert model.answer(tokens, **fields)[:2] == ("Copy: </think> ok<think>", "yes")


@pytest.mark.parametrize("form", FORMS)
def test_a_strict_tool_leaves_added_tokens_to_free_text(scripted, form):
    model = scripted(form)
    lead = "<row>a<row><row>" + ("<|python_tag|>" if form == "llama" else "")
    for text in "<row>", "a<row><row>b", lead + model.call("f", {"a": 1}):
        assert model.may_write(text, tools=TOOLS), text
    assert not model.may_write(lead + model.call("f", {"a": 3}), tools=TOOLS)
    if "qwen" in form:
        assert model.may_write("<think>a<row>b</think>yes", guided_choice=["yes"])
        assert not model.may_write("<think>a</think><row></think>yes", guided_choice=["yes"])


def test_only_the_answer_is_checked_and_a_stop_cannot_pass_it_off_as_whole(scripted):
    model, text = scripted("qwen"), '<think>a</think>{"a": 1}'
    shown = {"include_stop_str_in_output": True, "skip_special_tokens": False}
    for fields in {}, shown, shown | {"stop": "}"}:
        assert model.answer(text, guided_json=ONE, **fields)[3] == ""
    assert "not whole JSON" in model.answer(text, guided_json=ONE, stop="}")[3]
    call, named = model.call("f", {"a": 1}), {"function": {"name": "f"}}
    for choice, stop in (*product([named, "required"], ["1", "name", "\n"]), ("auto", "1")):
        assert "not whole JSON" in model.answer(call, tools=TOOLS, tool_choice=choice, stop=stop)[3]
