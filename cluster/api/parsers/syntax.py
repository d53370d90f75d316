"""How each family of models writes its reasoning and its calls."""

from typing import NamedTuple

CALL_ID = "[CALL_ID]"  # between a name and its arguments, from some of Mistral's models


class ReasoningMarkers(NamedTuple):
    opening: str
    closing: str


class JsonCallSyntax(NamedTuple):
    opening: str
    # One call, with NAME and ARGUMENTS to fill in, and what stands around and between several.
    call: str
    between: str
    before: str = ""
    after: str = ""
    closing: str = ""
    after_name: str = ""  # where a call is not one JSON object
    is_bare: bool = False  # a message that is such an object needs no opening
    id_length: int = 24


_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
HERMES = JsonCallSyntax(
    "<tool_call>", f"<tool_call>\n{_OBJECT}\n</tool_call>", "\n", closing="</tool_call>"
)
LLAMA = JsonCallSyntax(
    "<|python_tag|>", _OBJECT.replace("arguments", "parameters"), "; ", is_bare=True
)
# Its templates refuse an id of another length. Either form is read, whichever is enforced.
MISTRAL = JsonCallSyntax(
    "[TOOL_CALLS]", _OBJECT, ", ", "[TOOL_CALLS][", "]", after_name="[ARGS]", id_length=9
)
LATER_MISTRAL = MISTRAL._replace(
    call="[TOOL_CALLS]NAME[ARGS]ARGUMENTS", between="", before="", after=""
)

THINK, MISTRAL_THINK = (
    ReasoningMarkers("<think>", "</think>"),
    ReasoningMarkers("[THINK]", "[/THINK]"),
)


def calling_of(parser: str, template: str) -> JsonCallSyntax | None:
    """`parser` is a setting, with vLLM's names."""
    mistral = LATER_MISTRAL if "[ARGS]" in template else MISTRAL
    if parser != "auto":
        return {"hermes": HERMES, "llama3_json": LLAMA, "mistral": mistral}.get(parser)
    if HERMES.opening in template:
        return None if "<function=" in template else HERMES  # that one is XML inside
    if MISTRAL.opening in template:
        return mistral
    return LLAMA if "<|start_header_id|>" in template and '"parameters"' in template else None


def thinking_of(parser: str, template: str) -> ReasoningMarkers | None:
    if parser != "auto":
        return {"qwen3": THINK, "deepseek_r1": THINK, "mistral": MISTRAL_THINK}.get(parser)
    return next((one for one in (THINK, MISTRAL_THINK) if one.closing in template), None)
