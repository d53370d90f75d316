"""`/v1/chat/completions` over scripted workers."""

import pytest

from cluster.api.openai.chat import ChatBody
from cluster.api.protocol.conversation import Conversation, ForcedTool, ToolSpec
from tests.support.api import CHAT
from tests.support.models import CONTEXT, EOS
from tests.support.scripted_api import LOGPROB, ScriptedApi

HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {}}}
ANSWER = [*b'<think>Hm</think><tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>', EOS]


def test_a_body_becomes_a_conversation():
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief"}]}]
    body = {"messages": messages, "tools": [TOOL], "tool_choice": TOOL}
    body |= {"parallel_tool_calls": False, "reasoning_effort": "none"}
    assert ChatBody.parse(body).to_request().conversation == Conversation(
        messages=[{"role": "system", "content": "Be brief"}],
        tools=[ToolSpec("f", {}, False, TOOL)],
        tool_choice=ForcedTool("f"),
        parallel_tool_calls=False,
        template_variables={"reasoning_effort": "none", "enable_thinking": False},
    )


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_an_error_names_the_limit_that_was_given(model, field):
    status, answer = ScriptedApi(model).call(CHAT, {"messages": HELLO, field: CONTEXT})
    assert (status, answer["error"]["param"]) == (400, field)


@pytest.mark.parametrize("is_shown", [True, False])
def test_a_whole_message_has_its_reasoning_and_its_calls(agent_model, is_shown):
    body = {"messages": HELLO, "tools": [TOOL], "include_reasoning": is_shown}
    (choice,) = ScriptedApi(agent_model, ANSWER).call(CHAT, body)[1]["choices"]
    (call,) = choice["message"].pop("tool_calls")
    reasoning = {"reasoning": "Hm", "reasoning_content": "Hm"} if is_shown else {}
    assert choice["message"] == {"role": "assistant", "content": None} | reasoning
    assert call["function"] == {"name": "f", "arguments": '{"a": 1}'}
    assert choice["finish_reason"] == "tool_calls"


def test_a_streamed_call_is_named_once_and_its_arguments_follow(agent_model):
    body = {"messages": HELLO, "tools": [TOOL], "stream": True}
    _, chunks = ScriptedApi(agent_model, ANSWER).call(CHAT, body)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    first, *rest = calls = [call for delta in deltas for call in delta.get("tool_calls", [])]
    assert (first["index"], first["type"], first["function"]["name"]) == (0, "function", "f")
    assert all(call.keys() == {"index", "function"} for call in rest)
    assert "".join(call["function"]["arguments"] for call in calls) == '{"a": 1}'


def test_the_role_is_streamed_alone_before_the_first_logprob(model):
    body = {"messages": HELLO, "stream": True, "logprobs": True, "max_tokens": 1}
    role, token = (chunk["choices"][0] for chunk in ScriptedApi(model, b"x").call(CHAT, body)[1])
    assert role["delta"] == {"role": "assistant", "content": ""}
    assert role["logprobs"] == {"content": []}
    entry = {"token": "x", "logprob": LOGPROB, "bytes": [*b"x"], "top_logprobs": []}
    assert (token["delta"], token["logprobs"]) == ({"content": "x"}, {"content": [entry]})
