"""From the fields that ask for structured output to a grammar for llguidance."""

import io
import json
from subprocess import TimeoutExpired
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from cluster.api.errors import ApiError
from cluster.api.grammar_trial import MAX_COMPILE_S, fault_of
from cluster.api.nesting import json_object
from cluster.api.schemas import GenerationBody

MAX_GRAMMAR_CHARACTERS = 1 << 18
MAX_RULES = 1000  # converting GBNF takes time in their square
# Given free whitespace, a small model may write nothing else.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

Grammar = list[dict[str, Any]]  # the first is the whole, and may name the others


def lark(text: str, **parts: Grammar) -> Grammar:
    whole: Grammar = [{"lark_grammar": text}]
    for name, (first, *rest) in parts.items():
        whole += first | {"name": name}, *rest
    return whole


def of_schema(schema: dict[str, Any]) -> Grammar:
    own = schema.get("x-guidance")
    style = _JSON_STYLE | own if isinstance(own, dict) else _JSON_STYLE
    return [{"json_schema": schema | {"x-guidance": style}}]


def asked_for(body: GenerationBody) -> tuple[str, Grammar] | None:
    """The field that asks, and what for."""
    asked = [
        (field, kind, value)
        for field, structure in body.structures.items()
        for kind, value in structure
        if value is not None and value is not False
    ]
    if not asked:
        return None
    field, kind, value = asked[-1]
    if len(asked) > 1:
        raise ApiError(field, "only one structure can be asked for")
    _bounded_json(field, value)
    try:
        return field, _grammar_of(kind, value)
    except Exception as error:  # the converters raise many kinds
        raise ApiError(field, f"the {kind} cannot be read: {error}") from error


def as_text(field: str, grammar: Grammar) -> str:
    return _bounded_json(field, {"grammars": grammar})


def check_compiles(field: str, text: str) -> None:
    try:
        fault = fault_of(text)
    except TimeoutExpired:
        fault = f"it did not compile within {MAX_COMPILE_S} s"
    if fault:
        raise ApiError(field, fault)


def _grammar_of(kind: str, value: Any) -> Grammar:
    match kind:
        case "json_object":
            return of_schema({"type": "object"})
        case "json_schema":
            return of_schema(json_object(value) if isinstance(value, str) else value)
        case "regex":
            return lark(f"start: /{regex_to_lark(value, '')}/")
        case "choice":
            return lark("start: " + " | ".join(json.dumps(c, ensure_ascii=False) for c in value))
        case _:
            if len(value.splitlines()) > MAX_RULES:
                raise ValueError(f"it has over {MAX_RULES} lines")
            return lark(any_to_lark(value))


def _bounded_json(field: str, value: object) -> str:
    """Piece by piece, so that a huge one is refused early and stalls no stream."""
    text = io.StringIO()
    for piece in json.JSONEncoder().iterencode(value):
        text.write(piece)
        if text.tell() > MAX_GRAMMAR_CHARACTERS:
            raise ApiError(field, f"as JSON, it may have {MAX_GRAMMAR_CHARACTERS} characters")
    return text.getvalue()
