"""The tools of a Responses body. The model sees each of them as a function."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Discriminator, Field

from cluster.api.protocol.body import BodyPart
from cluster.api.protocol.conversation import (
    MAX_TOOLS,
    NO_PARAMETERS,
    TOOL_NAME_PATTERN,
    ToolSpec,
    function_spec,
)

CUSTOM_ARGUMENT = "input"  # the one argument of the function that stands for a custom tool

ToolName = Annotated[str, Field(pattern=TOOL_NAME_PATTERN)]


def flat_name(namespace: str | None, name: str) -> str:
    """The name by which the model knows a tool. It is spelt as in vLLM."""
    return f"{namespace}__{name}" if namespace else name


class FunctionTool(BodyPart):
    """A tool whose arguments are JSON."""

    type: Literal["function"]
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = NO_PARAMETERS
    strict: bool = False

    def to_spec(self, name: str) -> ToolSpec:
        return function_spec(name, self.description, self.parameters, self.strict)


class CustomFormat(BodyPart):
    """The form of a custom tool's input."""

    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class CustomTool(BodyPart):
    """A tool whose input is free text, such as Codex's `apply_patch`."""

    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: CustomFormat = Field(
        default=CustomFormat(type="text"),
        description="A grammar is shown to the model, and is not enforced.",
    )

    def to_spec(self, name: str) -> ToolSpec:
        about = "The tool's input, as plain text"
        if self.format.type == "grammar":
            about += f" in this {self.format.syntax} grammar:\n{self.format.definition}"
        parameters = {
            "type": "object",
            "properties": {CUSTOM_ARGUMENT: {"type": "string", "description": about}},
            "required": [CUSTOM_ARGUMENT],
        }
        return function_spec(name, self.description, parameters, strict=False)


def _not_hosted(tool: object) -> object:
    match tool:
        case {"type": "function", "function": dict(), **others} if "name" not in others:
            raise ValueError("a function's name and parameters belong in the tool itself here")
        case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
            raise ValueError(
                f"this server has no hosted or built-in tools, such as {kind[:64]!r};"
                " give the tool as a function"
            )
    return tool


_Member = Annotated[FunctionTool | CustomTool, Discriminator("type"), BeforeValidator(_not_hosted)]


class NamespaceTool(BodyPart):
    """A group of tools, as Codex sends those of an MCP server."""

    type: Literal["namespace"]
    name: ToolName = Field(description="The model sees each of its tools as NAMESPACE__NAME.")
    description: str = ""
    tools: list[_Member] = Field(max_length=MAX_TOOLS, fail_fast=True)


ResponsesTool = Annotated[
    FunctionTool | CustomTool | NamespaceTool, Discriminator("type"), BeforeValidator(_not_hosted)
]


class FlatTool(NamedTuple):
    """A tool that can be called, with the namespace that it came in."""

    namespace: str | None
    tool: FunctionTool | CustomTool

    @property
    def name(self) -> str:
        return flat_name(self.namespace, self.tool.name)

    def to_spec(self) -> ToolSpec:
        return self.tool.to_spec(self.name)


def flattened(tools: list[ResponsesTool]) -> Iterator[FlatTool]:
    for tool in tools:
        if not isinstance(tool, NamespaceTool):
            yield FlatTool(None, tool)
            continue
        for place, member in enumerate(tool.tools):
            if place == 0 and tool.description:  # once, since it may be pages of instructions
                about = f"{tool.description}\n\n{member.description}".strip()
                member = member.model_copy(update={"description": about})
            yield FlatTool(tool.name, member)


class ChosenTool(BodyPart):
    """A `tool_choice` that names one tool."""

    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None

    @property
    def flat_name(self) -> str:
        return flat_name(self.namespace, self.name)


class AllowedTools(BodyPart):
    """A `tool_choice` that names the tools to choose from."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChosenTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class ToolMode(BodyPart):
    """A `tool_choice` that is given as a word."""

    type: Literal["none", "auto", "required"]


def _as_choice(choice: object) -> object:
    return {"type": choice} if isinstance(choice, str) else choice


_TypedChoice = Annotated[ToolMode | ChosenTool | AllowedTools, Discriminator("type")]
ResponsesToolChoice = Annotated[
    _TypedChoice, BeforeValidator(_as_choice, Literal["none", "auto", "required"] | _TypedChoice)
]
