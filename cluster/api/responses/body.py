"""From the body of `/v1/responses` to a request."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import Field, PositiveInt, PrivateAttr, field_validator, model_validator

from cluster.api.openai.structured_outputs import Structure
from cluster.api.protocol.body import BodyPart, Refused
from cluster.api.protocol.call_arguments import check_arguments_size
from cluster.api.protocol.conversation import (
    MAX_TOOLS,
    Conversation,
    ForcedTool,
    ToolChoice,
    effort_variables,
)
from cluster.api.protocol.errors import ApiError
from cluster.api.protocol.requests import (
    FieldNames,
    GenerationRequest,
    OutputOptions,
    StructuredOutput,
)
from cluster.api.protocol.sampling_body import LogprobCount, SamplingBody
from cluster.api.protocol.transcript import Transcript
from cluster.api.protocol.unsupported import refuse_misplaced
from cluster.api.responses.items import STORES_NOTHING, FunctionCallItem, Input, MessageItem
from cluster.api.responses.tools import (
    AllowedTools,
    ChosenTool,
    FlatTool,
    ResponsesTool,
    ResponsesToolChoice,
    ToolMode,
    flattened,
)

MAX_INCLUDES = 64

_STORED_STATE = "previous_response_id", "conversation", "prompt", "previous_input_messages"
# Fields of chat completions, and where each belongs here.
_MISPLACED = {
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
    "guided_json": "text.format",
    "guided_regex": "structured_outputs.regex",
    "guided_choice": "structured_outputs.choice",
    "guided_grammar": "structured_outputs.grammar",
}


class TextFormat(BodyPart):
    """The value of `text.format`."""

    type: Literal["text", "json_object", "json_schema"]
    name: str = "answer"
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None  # a schema is always enforced

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("a schema belongs in text.format.schema, with the type json_schema")
        return self

    def structures(self) -> list[StructuredOutput]:
        if self.type == "text":
            return []
        return [StructuredOutput("text", self.type, self.json_schema)]

    def to_json(self) -> dict[str, Any]:
        if self.type == "json_schema":
            return self.model_dump(by_alias=True)
        return {"type": self.type}


class TextOptions(BodyPart):
    """The value of `text`."""

    format: TextFormat = TextFormat(type="text")


class ReasoningBody(BodyPart):
    """The value of `reasoning`."""

    effort: str | None = None


class PromptCacheOptions(BodyPart):
    """The value of `prompt_cache_options`. Every prompt is cached, whatever it says."""

    prewarm: Refused = None


class ResponsesBody(SamplingBody):
    """The body of `/v1/responses`."""

    input: Input = Field(
        description="What one role says in a row becomes one message. In a stream, text that"
        " follows a call comes after the last call."
    )
    instructions: str | None = None
    max_output_tokens: PositiveInt | None = Field(
        default=None,
        description="It is lowered to fit the context. An answer that reaches it is incomplete. In"
        " the usage, reasoning_tokens leaves out the closing marker.",
    )
    tools: list[ResponsesTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ResponsesToolChoice = Field(
        default=ToolMode(type="auto"),
        description="allowed_tools leaves the other tools out of the prompt.",
    )
    parallel_tool_calls: bool = True
    reasoning: ReasoningBody = ReasoningBody()
    text: TextOptions = TextOptions()
    include: Annotated[list[str], Field(max_length=MAX_INCLUDES, fail_fast=True)] = Field(
        default=[],
        description="reasoning.encrypted_content adds the reasoning in base64, not encrypted."
        " message.output_text.logprobs adds logprobs, which cover the reasoning too.",
    )
    top_logprobs: LogprobCount = Field(
        default=0, description="Above 0, it adds logprobs, whatever include says."
    )
    metadata: dict[str, Any] = {}
    prompt_cache_options: PromptCacheOptions = PromptCacheOptions()
    background: Refused = None
    context_management: Refused = None
    moderation: Refused = None
    # vLLM's additions.
    chat_template_kwargs: dict[str, Any] = {}
    include_reasoning: bool = True
    structured_outputs: Structure = Structure()

    _echo: dict[str, msgspec.Raw] = PrivateAttr(default_factory=dict)

    @classmethod
    def parse(cls, data: dict[str, Any]) -> Self:
        for name in _STORED_STATE:
            if data.get(name):
                raise ApiError(name, STORES_NOTHING)
        refuse_misplaced(data, _MISPLACED)
        body = super().parse(data)
        body._encode_echo(data)
        return body

    @field_validator("input")
    @classmethod
    def _few_arguments(cls, items: Input) -> Input:
        calls = (item for item in items if isinstance(item, FunctionCallItem))
        check_arguments_size({"function": {"arguments": call.arguments}} for call in calls)
        return items

    @field_validator("tools")
    @classmethod
    def _few_tools_with_own_names(cls, tools: list[ResponsesTool]) -> list[ResponsesTool]:
        names = [tool.name for tool in flattened(tools)]
        if len(names) > MAX_TOOLS:
            raise ValueError(f"there may be {MAX_TOOLS} tools in all")
        if len(set(names)) < len(names):
            raise ValueError("two of them have the same name")
        return tools

    @property
    def echo(self) -> dict[str, msgspec.Raw]:
        """The fields that a response repeats, encoded as the body was parsed: they can be large."""
        return self._echo

    def callable_tools(self) -> list[FlatTool]:
        tools = list(flattened(self.tools))
        if not isinstance(self.tool_choice, AllowedTools):
            return tools
        allowed = {tool.flat_name for tool in self.tool_choice.tools}
        if allowed - {tool.name for tool in tools}:
            raise ApiError("tool_choice", "it allows a tool that is not in tools")
        return [tool for tool in tools if tool.name in allowed]

    def to_request(self) -> GenerationRequest:
        conversation = self._conversation()
        structures = [*self.text.format.structures(), *self.structured_outputs.structures()]
        if structures and conversation.continue_final_message:
            raise ApiError(structures[0].field, "a structure cannot continue an unfinished message")
        return replace(
            super().to_request(),
            conversation=conversation,
            max_tokens=self.max_output_tokens,
            lowers_max_tokens=True,
            structures=structures,
            json_options=self.structured_outputs.json_options(),
            field_names=FieldNames(prompt="input", max_tokens="max_output_tokens"),
        )

    def output_options(self) -> OutputOptions:
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        logprobs = self.top_logprobs if has_logprobs else None
        return replace(super().output_options(), logprobs=logprobs)

    def _conversation(self) -> Conversation:
        transcript = Transcript(assistant_separator="\n")
        transcript.add_text("system", self.instructions or "")
        for item in self.input:
            item.add_to(transcript)
        if not (messages := transcript.messages()):
            raise ApiError("input", "it has no message")
        last = self.input[-1]
        is_unfinished = isinstance(last, MessageItem) and last.is_unfinished
        return Conversation(
            messages=messages,
            tools=[tool.to_spec() for tool in self.callable_tools()],
            tool_choice=self._tool_choice(),
            parallel_tool_calls=self.parallel_tool_calls,
            continue_final_message=is_unfinished and "tool_calls" not in messages[-1],
            folds_system_messages=True,
            template_variables=effort_variables(self.reasoning.effort) | self.chat_template_kwargs,
        )

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, ChosenTool):
            return ForcedTool(choice.flat_name)
        return choice.mode if isinstance(choice, AllowedTools) else choice.type

    def _encode_echo(self, data: dict[str, Any]) -> None:
        choice = self.tool_choice
        fields = {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "text": {"format": self.text.format.to_json()},
            "tool_choice": choice.type if isinstance(choice, ToolMode) else data["tool_choice"],
            "tools": data.get("tools") or [],
            "top_logprobs": self.top_logprobs,
        }
        for name, value in fields.items():
            try:
                self._echo[name] = msgspec.Raw(msgspec.json.encode(value))
            except UnicodeEncodeError as error:
                raise ApiError(name, "it has a lone surrogate") from error
