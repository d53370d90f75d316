"""The fields of a body that ask for structured output."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    model_validator,
)

from cluster.api.body import BodyPart, Refused

Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]


class Structure(BodyPart):
    json_schema: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    structural_tag: Refused = None


class NamedSchema(BodyPart):
    json_schema: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(BodyPart):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("json_schema is missing")
        return self
