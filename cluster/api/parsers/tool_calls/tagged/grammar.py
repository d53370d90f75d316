"""The grammar of one function's tagged arguments, from the schema that `relax` made of its own."""

import json
import re
from collections.abc import Iterator
from typing import Any

from llguidance import regex_to_lark

from cluster.api.grammars.builders import Grammar, lark
from cluster.api.grammars.json_schema.patterns import whole_match
from cluster.api.grammars.json_schema.relax import Schema
from cluster.api.grammars.json_schema.scalars import TYPES
from cluster.api.parsers.marker_tokens import ANY_TEXT, MarkerTokens, quoted
from cluster.api.parsers.tool_calls.tagged.schema_types import type_name
from cluster.api.parsers.tool_calls.tagged.string_formats import FORMATS
from cluster.api.parsers.tool_calls.tagged.syntax import ArgumentSyntax

MAX_GROWTH = 100  # over the schema, since each argument has its own copy of what it refers to

_ANY_KEY = r'/[^<>"\n]{1,128}/'
_REFERENCE = re.compile(r'"\$ref": "#/\$defs/(\d+)"')
_WORDS = {"boolean": (True, False), "null": (None,)}


def tagged_grammar(schema: dict[str, Any], syntax: ArgumentSyntax, tokens: MarkerTokens) -> Grammar:
    """Arguments come in the schema's order, and a string ends at its first closing tag.

    Raises `ValueError`.
    """
    return _GrammarWriter(schema, syntax, tokens).run()


class _GrammarWriter:
    """Collects the rules of one function's arguments.

    llguidance's lexer never goes back, so a text that may go on is one lexeme with its closing
    tag, unless that is a token.
    """

    def __init__(self, root: dict[str, Any], syntax: ArgumentSyntax, tokens: MarkerTokens) -> None:
        self._root, self._syntax, self._tokens = root, syntax, tokens
        self._definitions: dict[str, Schema] = root.get("$defs", {})
        self._closing = syntax.padding + syntax.closing
        self._names: dict[str, str] = {}  # of the rules, by their bodies
        self._rules: list[str] = []
        self._characters_left = MAX_GROWTH * len(json.dumps(root))

    def run(self) -> Grammar:
        branches = (branch for branch in self._branches(self._root) if "object" in _types(branch))
        objects = [one for branch in branches for one in self._objects(branch)]
        if not objects:
            raise ValueError("no arguments fit them")
        return lark("\n".join([f"start: {' | '.join(objects)}", *self._rules]))

    def _rule(self, body: str, name: str = "rule", options: str = "") -> str:
        """Define a rule once, and return its name. One in capitals is a lexeme."""
        if body not in self._names:
            self._names[body] = f"{name}{len(self._rules)}"
            self._rules.append(f"{self._names[body]}{options}: {body}")
        return self._names[body]

    def _charge(self, schema: Schema) -> str:
        """Count a subschema against the budget of work, and return its JSON."""
        text = json.dumps(schema)
        self._characters_left -= len(text)
        if self._characters_left < 0:
            raise ValueError("too many arguments refer to the same large definitions")
        return text

    def _branches(self, schema: Schema) -> Iterator[dict[str, Any]]:
        """The alternatives that have no union and no reference."""
        stack, seen = [schema], set()
        while stack:
            self._charge(schema := stack.pop())
            if schema is True:
                yield {}
            elif not schema or False in schema.get("allOf", ()):
                continue
            elif reference := schema.get("$ref"):
                if reference not in seen:
                    seen.add(reference)
                    stack.append(self._definitions[reference.rpartition("/")[2]])
            elif "anyOf" in schema:
                stack += reversed(schema["anyOf"])
            else:
                yield {key: schema[key] for key in schema if key not in ("$defs", "x-guidance")}

    def _objects(self, schema: dict[str, Any]) -> list[str]:
        """The expressions for the arguments that fit. There are none if a required one cannot."""
        if (constants := _constants(schema)) is not None:
            objects = (one for one in constants if isinstance(one, dict))
            texts = ("".join(map(self._syntax.write, one, one.values())) for one in objects)
            return [self._tokens.literal(text) or '""' for text in texts]
        properties, required = schema.get("properties", {}), set(schema.get("required", ()))
        arguments = []
        for key, value in properties.items():
            if argument := self._argument(quoted(key), value):
                arguments.append(argument if key in required else f"{argument}?")
            elif key in required:
                return []
        others = [*schema.get("patternProperties", {}).values()]
        others.append(schema.get("additionalProperties", True))
        if any(others):
            listed = f" & ~({' | '.join(map(quoted, properties))})" if properties else ""
            if argument := self._argument(self._rule(_ANY_KEY + listed, "KEY"), {"anyOf": others}):
                arguments.append(f"{argument}*")
        return [" ".join(arguments) or '""']

    def _argument(self, key: str, schema: Schema) -> str | None:
        if not (values := self._values(schema)):
            return None
        syntax, literal = self._syntax, self._tokens.literal
        value = self._rule(" | ".join(values))
        opening = f"{literal(syntax.before_key)} {key} {literal(syntax.after_key + syntax.padding)}"
        return self._rule(f"{opening} {value} {literal(syntax.after)}")

    def _values(self, schema: Schema) -> list[str]:
        """The expressions for a value and its closing tag."""
        values = []
        for branch in self._branches(schema):
            if (constants := _constants(branch)) is not None:
                values += [one for constant in constants for one in self._spellings(constant)]
                continue
            types = _types(branch)
            if "string" in types:
                if not (limits := _string_limits(branch)):
                    return [self._any_string()]  # which every other value is too
                values.append(self._string(limits))
            words = [word for name in types for word in _WORDS.get(name, ())]
            values += [one for word in words for one in self._spellings(word)]
            if others := [name for name in types if name not in ("string", *_WORDS)]:
                json_value = self._json(branch | {"type": others})
                values.append(f"{json_value} {self._tokens.literal(self._closing)}")
        return values

    def _spellings(self, value: Any) -> list[str]:
        texts = [value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)]
        if self._syntax.has_python_words and type_name(value) in _WORDS:
            texts.append(str(value))
        if self._syntax.closing in self._tokens.ids:  # the same letters in the text stay text
            closing = self._tokens.literal(self._closing)
            return [f"{quoted(text) if text else ''} {closing}" for text in texts]
        return [quoted(text + self._closing) for text in texts]

    def _any_string(self) -> str:
        closing = self._syntax.closing
        options = "" if closing in self._tokens.ids else "[lazy]"
        return self._rule(f"{ANY_TEXT} {self._tokens.literal(closing)}", options=options)

    def _string(self, limits: list[str]) -> str:
        closing = self._syntax.closing
        if closing in self._tokens.ids:
            text = self._rule(" & ".join(limits), "STRING")
            return f"{text} {self._tokens.literal(self._closing)}"
        unclosed = f"~({ANY_TEXT} {quoted(closing)} {ANY_TEXT})"
        return self._rule(f"({' & '.join([*limits, unclosed])}) {quoted(self._closing)}", "STRING")

    def _json(self, schema: dict[str, Any]) -> str:
        """A rule for JSON, with only the definitions that it needs."""
        needed: dict[str, Schema] = {}
        unread: list[Schema] = [schema]
        while unread:
            for name in _REFERENCE.findall(self._charge(unread.pop())):
                if name in self._definitions and name not in needed:
                    needed[name] = self._definitions[name]
                    unread.append(needed[name])
        whole = schema | {"$defs": needed, "x-guidance": self._root["x-guidance"]}
        return self._rule(f"%json {json.dumps(whole)}")


def _types(schema: dict[str, Any]) -> list[str]:
    return list(schema.get("type", TYPES))


def _scalar_parts(schema: dict[str, Any]) -> list[dict[str, Any]]:
    return [schema, *schema.get("allOf", ())]


def _constants(schema: dict[str, Any]) -> list[Any] | None:
    """The values that `const` and `enum` allow, or None if there is neither."""
    parts = _scalar_parts(schema)
    lists = [[part["const"]] for part in parts if "const" in part]
    lists += [part["enum"] for part in parts if "enum" in part]
    if not lists:
        return None
    types = set(_types(schema))
    if not types.isdisjoint({"number", "integer"}):
        types |= {"number", "integer"}  # 1.0 is an integer
    allowed = set.intersection(*({json.dumps(value) for value in values} for values in lists))
    return [one for one in lists[0] if json.dumps(one) in allowed and type_name(one) in types]


def _string_limits(schema: dict[str, Any]) -> list[str]:
    """Regular expressions that a string must all match."""
    patterns = []
    for part in _scalar_parts(schema):
        if part.get("minLength") or "maxLength" in part:
            fewest, most = int(part.get("minLength", 0)), part.get("maxLength")
            patterns.append(f"(?s:.{{{fewest},{'' if most is None else int(most)}}})")
        if part.get("format") in FORMATS:
            patterns.append(FORMATS[part["format"]])
        if part.get("pattern") and (pattern := whole_match(part["pattern"])):
            patterns.append(pattern)
    return [f"/{regex_to_lark(pattern, 'dw')}/" for pattern in patterns]
