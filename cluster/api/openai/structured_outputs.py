"""The fields of a body that ask for structured output."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    model_validator,
)

from cluster.api.protocol.body import BodyPart, Refused
from cluster.api.protocol.requests import JsonOptions, StructuredOutput

Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]


def _has_an_object(fields: dict[str, Any]) -> bool:
    """Whether a field holds an object, which under an unknown name is most likely a schema."""
    return any(value and isinstance(value, dict) for value in fields.values())


class Structure(BodyPart):
    """The value of vLLM's `structured_outputs`."""

    model_config = ConfigDict(extra="allow")  # to find a structure under a wrong name

    json_schema: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    # vLLM's options for JSON, which apply to a `response_format` too.
    disable_any_whitespace: bool = Field(default=False, description="Turns whitespace_pattern off.")
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = Field(
        default=None,
        description="A regular expression for the space in JSON. By default, JSON is on one line,"
        " with a space after each colon and comma.",
    )
    structural_tag: Refused = None

    def structures(self) -> list[StructuredOutput]:
        """Each kind of structure that is given."""
        field = "structured_outputs"
        kinds = (
            StructuredOutput(field, "json_schema", self.json_schema),
            StructuredOutput(field, "json_object", True if self.json_object else None),
            StructuredOutput(field, "regex", self.regex),
            StructuredOutput(field, "choice", self.choice),
            StructuredOutput(field, "grammar", self.grammar),
        )
        return [structure for structure in kinds if structure.value is not None]

    def json_options(self) -> JsonOptions:
        return JsonOptions(
            disable_additional_properties=self.disable_additional_properties,
            whitespace_pattern=None if self.disable_any_whitespace else self.whitespace_pattern,
        )

    @model_validator(mode="after")
    def _drops_nothing(self) -> Self:
        others = {name for name, value in (self.model_extra or {}).items() if value}
        is_beside = others & {"schema", "json_schema"} or _has_an_object(self.model_extra or {})
        if is_beside or (others and not self.structures()):
            raise ValueError("a schema belongs in json; the others are regex, choice and grammar")
        return self


class NamedSchema(BodyPart):
    """The value of `response_format.json_schema`."""

    model_config = ConfigDict(extra="allow")  # to find a schema that is given in its place

    json_schema: dict[str, Any] | None = Field(
        None,
        alias="schema",
        description="With no known $schema, it is read as draft 2020-12. Older spellings, such as"
        " a list for items, work in any draft. multipleOf is decimal. A $ref must name"
        " a part of the schema, or a draft's meta-schema.",
    )

    @model_validator(mode="after")
    def _drops_nothing(self) -> Self:
        others = (self.model_extra or {}).keys() - {"name", "description", "strict"}
        if others and self.json_schema is None:
            raise ValueError("the schema belongs in response_format.json_schema.schema")
        return self


class ResponseFormat(BodyPart):
    """The value of `response_format`."""

    model_config = ConfigDict(extra="allow")  # to find a schema that is given in its place

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    # Where llama.cpp takes it.
    bare_schema: dict[str, Any] | None = Field(default=None, alias="schema")

    def structures(self) -> list[StructuredOutput]:
        if self.type == "json_object":
            return [StructuredOutput("response_format", "json_object", True)]
        if self.type == "json_schema" and self.json_schema:
            schema = self.json_schema.json_schema
            return [StructuredOutput("response_format", "json_schema", schema)]
        return []

    @model_validator(mode="after")
    def _has_one_schema(self) -> Self:
        """Move any schema to where OpenAI has it."""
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
