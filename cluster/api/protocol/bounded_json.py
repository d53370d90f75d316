"""A client's JSON: shallow enough to walk by recursion, and small enough to stall no stream.

No other thread runs during a call into C, so each such call here has a bounded size.
"""

import json
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

MAX_NESTING = 64
MAX_VALUES = 1 << 21
MAX_COMPOSITES = 1 << 18  # strings, keys, arrays and objects, which cost far more than numbers
SLICE_CHARACTERS = 1 << 17

_DEPTH_CHANGE = {"[": 1, "{": 1, "]": -1, "}": -1}
_NOT_BRACKETS = re.compile(r"[^][{}]+")


def json_object(text: str) -> dict[str, Any]:
    """Decode a JSON object within the limits. Raises `ValueError`."""
    _check_shape(text)
    data = _decode(text)
    if not isinstance(data, dict):
        raise ValueError("it must be a JSON object")
    return data


# Hooks in Python, since each call of one lets the event loop have its turn.
_decode = json.JSONDecoder(parse_int=lambda s: int(s), parse_float=lambda s: float(s)).decode


def _check_shape(text: str) -> None:
    """Check the size and depth of a JSON text before any object is built from it."""
    values = ends = depth = 0
    for outline, quotes in _outside_strings(text):
        opened = outline.count("[") + outline.count("{")
        values += outline.count(",") + opened
        ends += quotes + 2 * opened  # a composite has two
        if values > MAX_VALUES:
            raise ValueError(f"it has over {MAX_VALUES} values")
        if ends > 2 * MAX_COMPOSITES:
            raise ValueError(f"it has over {MAX_COMPOSITES} strings, arrays and objects")
        changes = (_DEPTH_CHANGE[bracket] for bracket in _NOT_BRACKETS.sub("", outline))
        depths = list(accumulate(changes, initial=depth))
        depth = depths[-1]
        if max(depths) > MAX_NESTING:
            raise ValueError(f"it is nested more than {MAX_NESTING} deep")
        if min(depths) < 0:
            return  # the decoder will stop here, and say why


def _outside_strings(text: str) -> Iterator[tuple[str, int]]:
    """Yield each slice less its strings, with the number of quotes that open or close one."""
    escape, inside = "", 0
    for start in range(0, len(text), SLICE_CHARACTERS):
        piece = (escape + text[start : start + SLICE_CHARACTERS]).replace("\\\\", "")
        escape = "\\" if piece.endswith("\\") else ""
        parts = piece.replace('\\"', "").split('"')
        yield "".join(parts[inside::2]), len(parts) - 1
        inside = (inside + len(parts) - 1) % 2
