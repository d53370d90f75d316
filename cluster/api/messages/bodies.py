"""From the bodies of `/v1/messages` and `/v1/messages/count_tokens` to a request."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from cluster.api.messages.content import EffortConfig, InputMessage, TextBlocks, add_system_text
from cluster.api.messages.errors import ThreadNotFound
from cluster.api.messages.tools import ClientTool, MessagesToolChoice
from cluster.api.protocol.body import Body, BodyPart, Refused
from cluster.api.protocol.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation
from cluster.api.protocol.errors import ApiError
from cluster.api.protocol.requests import FieldNames, GenerationRequest, StructuredOutput
from cluster.api.protocol.sampling_body import SamplingBody, Stops
from cluster.api.protocol.transcript import Transcript
from cluster.api.protocol.unsupported import MISPLACED, refuse_misplaced

MAX_EDITS = 16

# Fields of chat completions, and where each belongs here.
_MISPLACED = {
    "stop": "stop_sequences",
    "reasoning_effort": "output_config.effort",
    **dict.fromkeys(
        ["response_format", "structured_outputs", "guided_json", *MISPLACED], "output_config.format"
    ),
}


class ThinkingConfig(BodyPart):
    """The value of `thinking`. Its `budget_tokens` is not enforced."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str = "summarized"


class OutputFormat(BodyPart):
    """The value of `output_config.format`."""

    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(EffortConfig):
    """The value of `output_config`."""

    format: OutputFormat | None = None
    task_budget: Refused = None


class KeptThinking(BodyPart):
    """The turns whose thinking stays in the prompt: all, or the last `value` of them."""

    type: Literal["all", "thinking_turns"]
    value: PositiveInt = 1


def _as_kept(keep: object) -> object:
    return {"type": "all"} if keep == "all" else keep


def _only_clears_thinking(edit: object) -> object:
    match edit:
        case {"type": str(kind)} if kind != "clear_thinking_20251015":
            raise ValueError("this server can clear only thinking; shorten the messages yourself")
    return edit


class ClearThinking(BodyPart):
    """An edit that leaves earlier thinking out of the prompt."""

    type: Literal["clear_thinking_20251015"]
    keep: Annotated[KeptThinking, BeforeValidator(_as_kept, Literal["all"] | KeptThinking)] = (
        KeptThinking(type="thinking_turns")
    )


class ContextManagement(BodyPart):
    """The value of `context_management`."""

    edits: list[Annotated[ClearThinking, BeforeValidator(_only_clears_thinking)]] = Field(
        default=[], max_length=MAX_EDITS, fail_fast=True
    )


class NewThread(BodyPart):
    """The value of `thread`, which Anthropic's tool runner sends by default. Nothing is stored."""

    type: Literal["create"]


class CountTokensBody(Body):
    """The body of `/v1/messages/count_tokens`, which has the fields that make up a prompt."""

    messages: list[InputMessage] = Field(
        min_length=1,
        max_length=MAX_MESSAGES,
        fail_fast=True,
        description="What one role says in a row becomes one message. In a stream, text that"
        " follows a call comes after the last call.",
    )
    system: TextBlocks = Field(
        default=[],
        description="Claude Code's billing line is dropped, since it differs between requests.",
    )
    tools: list[ClientTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: MessagesToolChoice = MessagesToolChoice(type="auto")
    thinking: ThinkingConfig | None = Field(
        default=None,
        description="budget_tokens is not enforced, so only max_tokens cuts a thought short. In"
        " the usage, thinking_tokens leaves out the closing marker.",
    )
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement = ContextManagement()
    mcp_servers: Refused = None
    chat_template_kwargs: dict[str, Any] = {}  # vLLM's addition

    def to_conversation(self) -> Conversation:
        messages = self._template_messages()
        is_prefilled = self._is_prefilled(messages)
        if is_prefilled and not messages[-1]["content"]:
            messages, is_prefilled = messages[:-1], False
        if not messages:
            raise ApiError("messages", "they are all empty")
        return Conversation(
            messages=messages,
            tools=[tool.to_spec() for tool in self.tools],
            tool_choice=self.tool_choice.to_choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            continue_final_message=is_prefilled,
            folds_system_messages=True,
            template_variables=self._thinking_variables() | self.chat_template_kwargs,
        )

    def _template_messages(self) -> list[dict[str, Any]]:
        # A prefill and its continuation come back as two texts, which may meet inside a word.
        transcript = Transcript(assistant_separator="")
        for block in self.system:
            add_system_text(transcript, block.text)
        users = [at for at, message in enumerate(self.messages) if message.role == "user"]
        last_user, thinking_from = max(users, default=0), self._first_with_thinking()
        for at, message in enumerate(self.messages):
            expires = message.role == "system" and message.clear_at == "next_user_message"
            if not (expires and at < last_user):
                message.add_to(transcript, keeps_thinking=at >= thinking_from)
        return transcript.messages()

    def _is_prefilled(self, messages: list[dict[str, Any]]) -> bool:
        """True if they end in the start of an answer. One that has calls is complete."""
        if self.messages[-1].role != "assistant" or not messages:
            return False
        return messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]

    def _first_with_thinking(self) -> int:
        """The index of the first message whose thinking is kept."""
        kept = [edit.keep for edit in self.context_management.edits]
        counts = [keep.value for keep in kept if keep.type == "thinking_turns"]
        roles = [message.role for message in self.messages]
        last_answer = max((at for at, role in enumerate(roles) if role == "assistant"), default=0)
        starts = [at for at in range(last_answer) if self.messages[at].opens_a_turn]
        return starts[-min(counts)] if counts and min(counts) <= len(starts) else 0

    def _thinking_variables(self) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        for config in self.output_config, *(message.output_config for message in self.messages):
            if config.effort:  # the last one holds
                variables["reasoning_effort"] = config.effort
        return variables


class MessagesBody(SamplingBody, CountTokensBody):
    """The body of `/v1/messages`."""

    max_tokens: NonNegativeInt = Field(
        description="0 only fills the cache. An answer that the context or the KV cache cuts short"
        " stops with model_context_window_exceeded."
    )
    stop: Stops = Field([], alias="stop_sequences")
    output_format: OutputFormat | None = None  # the earlier place of `output_config.format`
    compaction: Refused = None
    container: Refused = None
    thread: NewThread | None = Field(
        default=None,
        description="Nothing is stored, so create has no effect, and continue gets a 404 with"
        " thread_not_found. Anthropic's tool runner asks for a thread unless it has"
        " thread=False.",
    )

    @classmethod
    def parse(cls, data: dict[str, Any]) -> Self:
        match data.get("thread"):
            case {"type": "continue"}:  # before the messages are checked, since it may have none
                raise ThreadNotFound
        refuse_misplaced(data, _MISPLACED)
        return super().parse(data)

    def to_request(self) -> GenerationRequest:
        conversation = self.to_conversation()
        formats = {"output_format": self.output_format, "output_config": self.output_config.format}
        structures = [
            StructuredOutput(field, "json_schema", given.json_schema)
            for field, given in formats.items()
            if given
        ]
        if structures and conversation.continue_final_message:
            raise ApiError(structures[0].field, "a schema cannot follow a prefilled answer")
        return replace(
            super().to_request(),
            conversation=conversation,
            # 0 asks to fill the cache, and a worker computes a prompt only to sample from it.
            max_tokens=max(self.max_tokens, 1),
            lowers_max_tokens=True,
            structures=structures,
            field_names=FieldNames(prompt="messages"),
        )
