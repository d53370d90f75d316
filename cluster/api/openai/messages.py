"""The fields of a body that its chat template is given: messages and tools."""

from typing import Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    field_validator,
    model_validator,
)

from cluster.api.openai.content import CallPart, Content, ReasoningPart, RefusalPart, TextPart
from cluster.api.protocol.body import Body, BodyPart, Refused
from cluster.api.protocol.call_arguments import check_arguments_size, with_parsed_arguments
from cluster.api.protocol.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    NO_PARAMETERS,
    TOOL_NAME_PATTERN,
    Conversation,
    ForcedTool,
    ToolChoice,
    ToolSpec,
    effort_variables,
)


class Function(BodyPart):
    """The definition of a tool."""

    model_config = ConfigDict(extra="allow")

    name: str = Field(pattern=TOOL_NAME_PATTERN)
    description: str = ""
    parameters: dict[str, Any] = NO_PARAMETERS
    strict: bool = False


class Tool(BodyPart):
    """An entry of `tools`."""

    type: Literal["function"] = "function"
    function: Function
    _sent: dict[str, Any] = PrivateAttr(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_sent(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        tool = handler(data)
        if isinstance(data, dict):
            tool._sent = data
        return tool

    def to_spec(self) -> ToolSpec:
        function = self.function
        return ToolSpec(function.name, function.parameters, function.strict, self._for_template())

    def _for_template(self) -> dict[str, Any]:
        """The tool as the client sent it, since models are trained on such text, less nulls."""
        tool = _without_nulls(self._sent) | {"function": _without_nulls(self._sent["function"])}
        return tool if "type" in tool else {"type": self.type} | tool  # templates test for it


class NamedTool(Tool):
    """A `tool_choice` that names one function."""

    model_config = ConfigDict(json_schema_extra={"description": "As a `tool_choice`."})


class ChatMessage(BodyPart):
    """An entry of `messages`."""

    model_config = ConfigDict(extra="allow")  # a template may read `name` or `tool_calls`

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = Field(
        default=[],
        description="An assistant's refusal becomes content, its reasoning parts become its"
        " reasoning, and its call parts become tool_calls. redacted_thinking is"
        " dropped.",
    )

    @model_validator(mode="after")
    def _only_an_assistant_has_other_parts(self) -> Self:
        for part in self.content:
            if self.role != "assistant" and not isinstance(part, TextPart):
                raise ValueError(f"only an assistant's message can have a {part.type} part")
        return self

    @property
    def calls(self) -> list[Any]:
        """The message's `tool_calls`, or else those among its parts, where SDKs repeat them."""
        calls = (self.model_extra or {}).get("tool_calls")
        if calls and isinstance(calls, list):
            return calls
        return [part.call for part in self.content if isinstance(part, CallPart)]

    def for_template(self) -> dict[str, Any]:
        texts = [part.text for part in self.content if isinstance(part, TextPart | RefusalPart)]
        role = "system" if self.role == "developer" else self.role
        message = (self.model_extra or {}) | {"role": role, "content": "\n".join(texts)}
        message.pop("tool_calls", None)
        if calls := self.calls:
            message["tool_calls"] = list(map(with_parsed_arguments, calls))
        if role != "assistant":
            return message
        if not message["content"] and isinstance(message.get("refusal"), str):
            message["content"] = message["refusal"]
        pieces = [part.reasoning_text for part in self.content if isinstance(part, ReasoningPart)]
        if reasoning := message.get("reasoning") or "\n".join(filter(None, pieces)):
            message["reasoning_content"] = message.get("reasoning_content") or reasoning
        return message


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


class ConversationBody(Body):
    """The fields of a body that make up a conversation."""

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    add_special_tokens: bool = False  # the template adds its own
    add_generation_prompt: bool = True
    continue_final_message: bool = Field(
        default=False, description="The rest of an unclosed thought comes as reasoning."
    )
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = Field(
        default=None,
        description="Goes to the template. 'none' turns thinking off, but gpt-oss takes only low,"
        " medium or high.",
    )
    tools: list[Tool] = Field(
        [],
        max_length=MAX_TOOLS,
        fail_fast=True,
        description="They go to the template. Text that only looks like a call stays content. The"
        " results of parallel calls are put in the order of those calls, if their ids"
        " tell it.",
    )
    tool_choice: Literal["none", "auto", "required"] | NamedTool = Field(
        default="auto",
        description="Under auto, a structure makes the answer either that structure or valid"
        " calls. With min_tokens or a beam search, a strict call under auto is"
        " validated but has no grammar. A stop inside a call that is not enforced gives"
        " the finish reason stop.",
    )
    # Each would change the prompt.
    chat_template: Refused = None
    documents: Refused = None

    @field_validator("messages")
    @classmethod
    def _few_arguments(cls, messages: list[ChatMessage]) -> list[ChatMessage]:
        check_arguments_size(call for message in messages for call in message.calls)
        return messages

    def to_conversation(self, parallel_tool_calls: bool = True) -> Conversation:
        return Conversation(
            messages=[message.for_template() for message in self.messages],
            tools=[tool.to_spec() for tool in self.tools],
            tool_choice=self._tool_choice(),
            parallel_tool_calls=parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            template_variables=effort_variables(self.reasoning_effort) | self.chat_template_kwargs,
        )

    def _tool_choice(self) -> ToolChoice:
        if isinstance(self.tool_choice, NamedTool):
            return ForcedTool(self.tool_choice.function.name)
        return self.tool_choice
