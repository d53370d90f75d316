"""Checking flags against the model whose fields they are."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from workers.config.errors import StartupError

M = TypeVar("M", bound=BaseModel)


def flag_of(field: str) -> str:
    return "--" + field.replace("_", "-")


def parse_flags(model: type[M], flags: dict[str, Any]) -> M:
    try:
        return model(**flags)
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise StartupError(str(first["ctx"]["error"])) from error
        flag = flag_of(str(first["loc"][0]))
        raise StartupError(f"{flag} is {first['input']!r}: {first['msg']}") from error
