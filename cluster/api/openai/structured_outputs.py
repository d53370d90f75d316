"""The fields of a body that ask for structured output."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    model_validator,
)

from cluster.api.protocol.body import BodyPart, Refused

Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]

KINDS = "json_schema", "json_object", "regex", "choice", "grammar"


def _has_an_object(fields: dict[str, Any]) -> bool:
    """Under an unknown name, that is most likely a schema."""
    return any(value and isinstance(value, dict) for value in fields.values())


class Structure(BodyPart):
    model_config = ConfigDict(extra="allow")  # to find a structure under a wrong name

    json_schema: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    # vLLM's options for JSON, which apply to a `response_format` too.
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: Refused = None

    @property
    def asked(self) -> list[tuple[str, Any]]:
        """Each kind of structure that is given, with its value."""
        values = ((kind, self.__dict__[kind]) for kind in KINDS)
        return [(kind, value) for kind, value in values if value is not None and value is not False]

    @model_validator(mode="after")
    def _drops_nothing(self) -> Self:
        others = {name for name, value in (self.model_extra or {}).items() if value}
        is_beside = others & {"schema", "json_schema"} or _has_an_object(self.model_extra or {})
        if is_beside or (others and not self.asked):
            raise ValueError("a schema belongs in json; the others are regex, choice and grammar")
        return self


class NamedSchema(BodyPart):
    model_config = ConfigDict(extra="allow")  # to find a schema that is given in its place

    json_schema: dict[str, Any] | None = Field(None, alias="schema")

    @model_validator(mode="after")
    def _drops_nothing(self) -> Self:
        others = (self.model_extra or {}).keys() - {"name", "description", "strict"}
        if others and self.json_schema is None:
            raise ValueError("the schema belongs in response_format.json_schema.schema")
        return self


class ResponseFormat(BodyPart):
    model_config = ConfigDict(extra="allow")  # to find a schema that is given in its place

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    # Where llama.cpp takes it.
    bare_schema: dict[str, Any] | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _has_one_schema(self) -> Self:
        """Leaves any schema where OpenAI has it."""
        others = self.model_extra or {}
        if others.keys() & {"required", "$ref", "$schema"} or _has_an_object(others):
            raise ValueError("the schema belongs in response_format.json_schema.schema")
        named = self.json_schema.json_schema if self.json_schema else None
        if named is not None and self.bare_schema not in (None, named):
            raise ValueError("it has two schemas; keep the one in json_schema.schema")
        schema = self.bare_schema if named is None else named
        if schema is None:
            if self.type != "json_schema":
                return self
            if not self.json_schema:
                raise ValueError("json_schema is missing")
            schema = {"type": "object"}
        if self.type == "text":
            raise ValueError("a schema needs the type json_schema")
        if self.type == "json_object":
            schema = {"type": "object"} | schema
        self.type, self.bare_schema = "json_schema", None
        self.json_schema = NamedSchema(schema=schema)
        return self
