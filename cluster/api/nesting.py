"""A client's JSON, shallow enough for any code that walks it by recursion."""

import json
from itertools import chain
from typing import Any

MAX_NESTING = 64
_TOO_DEEP = f"it is nested more than {MAX_NESTING} deep"


def json_object(text: str | bytearray) -> dict[str, Any]:
    """Raises `ValueError`."""
    try:
        data = json.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if not isinstance(data, dict):
        raise ValueError("it must be a JSON object")
    level: list[Any] = [data]
    for _ in range(MAX_NESTING):
        inside = chain.from_iterable(v.values() if isinstance(v, dict) else v for v in level)
        if not (level := [value for value in inside if type(value) in (list, dict)]):
            return data
    raise ValueError(_TOO_DEEP)
