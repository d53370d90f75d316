"""The base of every request body. Unknown fields are ignored, and a null takes its default."""

from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    ValidationError,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from cluster.api.errors import ApiError

_NESTED_FIELDS = "messages", "stream_options", "tools", "response_format", "structured_outputs"


def _asks_nothing(value: object) -> None:
    if value:
        raise ValueError("this is not supported")


Refused = Annotated[object, AfterValidator(_asks_nothing), SkipJsonSchema()]


class BodyPart(BaseModel):
    # An error that reaches a log must not bring a prompt with it.
    model_config = ConfigDict(strict=True, allow_inf_nan=False, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: object) -> object:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class Body(BodyPart):
    model: str | None = None

    @classmethod
    def parse(cls, data: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            field, *_ = (problem := error.errors()[0])["loc"]
            inside = problem["loc"][1:] if field in _NESTED_FIELDS else ()
            where = f" (at {'.'.join(map(str, inside))})" if inside else ""
            raise ApiError(str(field), problem["msg"] + where) from error
