"""The calls and the finish reason of a chat, however its tokens arrive."""

import json

import pytest

from cluster.api.openai.chat import ChatBody, ChatWriter
from cluster.api.pipeline.constraints import constraints_of
from cluster.api.pipeline.output_processor import OutputProcessor
from cluster.api.pipeline.served_model import ServedModel
from cluster.api.protocol.events import Usage
from cluster.config.settings import parse_config
from tests.support.grammars import SCHEMA
from tests.support.models import EOS
from workers.protocol.requests import Sample

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [
    {"type": "function", "function": {"name": "record", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "wait"}},
]


@pytest.mark.parametrize("at_once", [1, 3, 1000])
def test_two_calls_are_the_same_however_they_come_and_a_cut_one_is_no_call(
    tokenizer_folder, at_once
):
    config = parse_config({"model": "any", "tool_call_parser": "hermes"})
    model = ServedModel(config, tokenizer_folder)
    first = '<tool_call>{"name": "wait", "arguments": {}}</tool_call>'
    data = (first + '<tool_call>{"name": "record", "arguments": {"a": "é;"}}</tool_call>').encode()

    def answer(data, finish, **fields):
        body = ChatBody.parse({"messages": HELLO, "tools": TOOLS, **fields})
        request, samples = body.to_request(), list(map(Sample, data))
        choice = OutputProcessor(0, [1], request, model, constraints_of(request, [1], model))
        whole = choice.push([], None)
        while not choice.finish:
            now, samples = samples[:at_once], samples[at_once:]
            whole.extend(choice.push(now, None if samples else finish))
        pieces = ChatWriter(body, "any", model.tokenizer).whole([whole], Usage(0, 0, 0), [])
        (shown,) = json.loads(b"".join(pieces))["choices"]
        calls = [call["function"]["arguments"] for call in shown["message"]["tool_calls"]]
        return calls, shown["finish_reason"]

    ended, cut = [*data, EOS], data.partition(b";")[0]
    assert answer(ended, "stop") == (["{}", '{"a": "é;"}'], "tool_calls")
    assert answer(cut, "length") == (["{}", '{"a": "é'], "length")
    assert answer(ended, "stop", stop=";") == (["{}", '{"a": "é'], "stop")
    assert answer([*cut, EOS], "stop") == (["{}", '{"a": "é'], "stop")
    assert answer(ended, "stop", stop="</tool_call>") == (["{}"], "tool_calls")
    assert answer(ended, "stop", stop=";", parallel_tool_calls=False) == (["{}"], "tool_calls")
