"""Finds a model's form of tool calls, by `--tool-call-parser` or from its chat template."""

from typing import Protocol

from cluster.api.parsers.tool_calls import hermes, llama, mistral
from cluster.api.parsers.tool_calls.base import ToolCallFormat


class _FormatModule(Protocol):
    """What the file of each form defines."""

    def is_used_by(self, template: str) -> bool: ...

    def format_for(self, template: str) -> ToolCallFormat: ...


# By vLLM's names for their parsers, in the order in which "auto" tries them.
_MODULES: dict[str, _FormatModule] = {"hermes": hermes, "mistral": mistral, "llama3_json": llama}

# A grammar can make any model write this form, if it has none of its own.
FALLBACK_FORMAT: ToolCallFormat = llama.LLAMA


def tool_call_format_of(parser: str, template: str) -> ToolCallFormat | None:
    if parser != "auto":
        return _MODULES[parser].format_for(template) if parser in _MODULES else None
    if hermes.is_used_by(template) and "<function=" in template:
        return None  # the tags are Hermes's, but the call between them is XML
    for module in _MODULES.values():
        if module.is_used_by(template):
            return module.format_for(template)
    return None
