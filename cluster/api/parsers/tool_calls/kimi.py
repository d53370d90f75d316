"""Kimi K2's tool calls: an id that holds the function's name, and then JSON.

The id is `functions.NAME:INDEX`, counted through the conversation. The model imitates the ids of
earlier calls, so those must have this form too, whatever the client sent.

llama.cpp's copies of the template change a list, which the sandbox of `transformers` forbids. With
those, results lose their ids, and the reasoning before a call is left out.
"""

import re
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from cluster.api.parsers.tool_calls.base import CallParserFactory
from cluster.api.parsers.tool_calls.call_parser import CallOptions
from cluster.api.parsers.tool_calls.delimited import DelimitedCallFormat, DelimitedCallParser
from cluster.api.parsers.tool_calls.syntax import CallSyntax
from cluster.api.protocol.conversation import Conversation

_NAMESPACE = "functions."
_SYNTAX = CallSyntax(
    opening="<|tool_calls_section_begin|>",
    call=f"<|tool_call_begin|>{_NAMESPACE}NAME:INDEX"
    "<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
    between="",
    before="<|tool_calls_section_begin|>",
    after="<|tool_calls_section_end|>",
)
# The parser takes the whole id for the name, since the model may leave out a part of it.
_PARSED_SYNTAX = _SYNTAX._replace(call=_SYNTAX.call.replace(f"{_NAMESPACE}NAME:INDEX", "NAME"))


def _call_id(name: str, index: int) -> str:
    return f"{_NAMESPACE}{name}:{index}"


class _KimiParser(DelimitedCallParser):
    """Reads names out of ids. It counts the calls itself, so that no id is given twice."""

    def _function_name(self, written: str) -> str:
        return re.sub(r":\d+$", "", written).removeprefix(_NAMESPACE)

    def _new_id(self, name: str) -> str:
        return _call_id(name, self._options.earlier_calls + self.calls)


class _KimiFormat(DelimitedCallFormat):
    """Kimi K2's form of tool calls."""

    may_interrupt_reasoning = True

    def parser_factory(self, conversation: Conversation) -> CallParserFactory:
        return partial(_KimiParser, _PARSED_SYNTAX, CallOptions.of(conversation))

    def for_template(self, conversation: Conversation) -> Conversation:
        indices = count()
        new_ids: dict[str, str] = {}

        def renamed(call: Any) -> Any:
            index = next(indices)
            match call:
                case {"function": {"name": str(name)}}:
                    new_ids[str(call.get("id"))] = _call_id(name, index)
                    return call | {"id": _call_id(name, index)}
            return call

        messages = []
        for message in conversation.messages:
            if "tool_calls" in message:
                message = message | {"tool_calls": list(map(renamed, message["tool_calls"]))}
            elif message["role"] == "tool" and str(message.get("tool_call_id")) in new_ids:
                message = message | {"tool_call_id": new_ids[str(message.get("tool_call_id"))]}
            messages.append(message)
        return replace(conversation, messages=messages)


KIMI = _KimiFormat(_SYNTAX)


def is_used_by(template: str) -> bool:
    return _SYNTAX.opening in template


def format_for(template: str) -> DelimitedCallFormat:
    return KIMI
