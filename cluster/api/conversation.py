"""The fields of a body that its chat template is given: messages and tools."""

import contextlib
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
)

from cluster.api.body import Body, BodyPart, Refused
from cluster.api.nesting import MAX_COMPOSITES, json_object

MAX_TOOLS = 512
MAX_MESSAGES = 10_000  # and parts in one message


def _as_parts(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class Function(BodyPart):
    model_config = ConfigDict(extra="allow")  # for the template

    name: str = Field(pattern=r'^[^"\\\x00-\x1f]{1,128}$')
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


class Tool(BodyPart):
    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> dict[str, Any]:
        return {"type": self.type, "function": self.function.model_dump(exclude_unset=True)}


class NamedTool(Tool):
    """As a `tool_choice`."""


class TextPart(BodyPart):
    type: Literal["text"]
    text: str


_Parts = Annotated[list[TextPart], Field(max_length=MAX_MESSAGES, fail_fast=True)]


class ChatMessage(BodyPart):
    model_config = ConfigDict(extra="allow")  # a template may read `name` or `tool_calls`

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[_Parts, BeforeValidator(_as_parts, str | _Parts)] = []

    @property
    def calls(self) -> list[Any]:
        calls = (self.model_extra or {}).get("tool_calls")
        return calls if isinstance(calls, list) else []

    def for_template(self) -> dict[str, Any]:
        content = "\n".join(part.text for part in self.content)
        role = "system" if self.role == "developer" else self.role
        message = (self.model_extra or {}) | {"role": role, "content": content}
        message.pop("tool_calls", None)
        if self.calls:
            message["tool_calls"] = list(map(_with_parsed_arguments, self.calls))
        return message


def _arguments_text(call: Any) -> str | None:
    match call:
        case {"function": {"arguments": str(text)}}:
            return text or "{}"
    return None


def _with_parsed_arguments(call: Any) -> Any:
    """Clients send them as text, and templates expect the object."""
    if text := _arguments_text(call):
        with contextlib.suppress(ValueError):
            return call | {"function": call["function"] | {"arguments": json_object(text)}}
    return call


class Conversation(Body):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    add_special_tokens: bool = False  # the template adds its own
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    # Each would change the prompt.
    chat_template: Refused = None
    documents: Refused = None

    @field_validator("messages")
    @classmethod
    def _few_arguments(cls, messages: list[ChatMessage]) -> list[ChatMessage]:
        """They are JSON inside strings, which the limits on the body do not look into."""
        texts = (_arguments_text(call) or "" for message in messages for call in message.calls)
        if sum(text.count("[") + text.count("{") for text in texts) > MAX_COMPOSITES:
            raise ValueError(f"the arguments of calls may open {MAX_COMPOSITES} brackets in all")
        return messages

    @property
    def template_variables(self) -> dict[str, Any]:
        if (effort := self.reasoning_effort) is None:
            return self.chat_template_kwargs
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return implied | self.chat_template_kwargs
