"""From a structured output or a tool's parameters to a grammar for llguidance."""

import io
import json
from subprocess import TimeoutExpired
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from cluster.api.grammars.compile_check import MAX_COMPILE_S, compile_error
from cluster.api.grammars.json_schema.relax import relax
from cluster.api.protocol.bounded_json import json_object
from cluster.api.protocol.errors import ApiError
from cluster.api.protocol.requests import JsonOptions, StructuredOutput

MAX_GRAMMAR_CHARACTERS = 1 << 18
MAX_RULES = 1000  # converting GBNF takes time in their square
# Given free whitespace, a small model may write nothing else.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

Grammar = list[dict[str, Any]]  # the first is the whole, and may name the others


def lark(text: str, **parts: Grammar) -> Grammar:
    """A grammar in Lark's syntax, which may refer to each of the `parts` as `@name`."""
    whole: Grammar = [{"lark_grammar": text}]
    for name, (first, *rest) in parts.items():
        whole += first | {"name": name}, *rest
    return whole


def argument_grammars(schemas: dict[str, dict[str, Any]]) -> dict[str, Grammar]:
    """The grammar of each function's arguments, which allows none that its schema leaves out."""
    _bounded_json("tools", schemas)
    options, grammars = JsonOptions(disable_additional_properties=True), {}
    for name, schema in schemas.items():
        try:
            grammars[name] = _of_schema(schema, options)
        except Exception as error:  # a malformed keyword can raise many kinds
            raise ApiError("tools", f"the parameters of {name} cannot be read: {error}") from error
    return grammars


def grammar_for(structure: StructuredOutput, options: JsonOptions) -> Grammar:
    field, kind, value = structure
    _bounded_json(field, value)
    try:
        return _grammar_of(kind, value, options)
    except Exception as error:  # the converters raise many kinds
        raise ApiError(field, f"the {kind} cannot be read: {error}") from error


def as_text(field: str, grammar: Grammar) -> str:
    return _bounded_json(field, {"grammars": grammar})


def check_compiles(field: str, text: str) -> None:
    try:
        reason = compile_error(text)
    except TimeoutExpired:
        reason = f"it did not compile within {MAX_COMPILE_S} s"
    if reason:
        raise ApiError(field, reason)


def _of_schema(schema: dict[str, Any], options: JsonOptions) -> Grammar:
    style: dict[str, Any] = _JSON_STYLE
    if options.whitespace_pattern is not None:
        style = {"whitespace_pattern": options.whitespace_pattern}
    if isinstance(own := schema.get("x-guidance"), dict):
        style = style | own
    relaxed = relax(schema, len(json.dumps(schema)), options.disable_additional_properties)
    # Leniency passes over an unknown format.
    return [{"json_schema": relaxed | {"x-guidance": style | {"lenient": True}}}]


def _grammar_of(kind: str, value: Any, options: JsonOptions) -> Grammar:
    match kind:
        case "json_schema":
            return _of_schema(json_object(value) if isinstance(value, str) else value, options)
        case "regex":
            return lark(f"start: /{regex_to_lark(value, '')}/")
        case "choice":
            return lark("start: " + " | ".join(json.dumps(c, ensure_ascii=False) for c in value))
        case _:
            if len(value.splitlines()) > MAX_RULES:
                raise ValueError(f"it has over {MAX_RULES} lines")
            return lark(any_to_lark(value))


def _bounded_json(field: str, value: object) -> str:
    """Encode piece by piece, so that a huge value is refused early and stalls no stream."""
    text = io.StringIO()
    for piece in json.JSONEncoder().iterencode(value):
        text.write(piece)
        if text.tell() > MAX_GRAMMAR_CHARACTERS:
            raise ApiError(field, f"as JSON, it may have {MAX_GRAMMAR_CHARACTERS} characters")
    return text.getvalue()
