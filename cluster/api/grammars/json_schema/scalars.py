"""What llguidance can enforce of a schema's keywords for types, strings, numbers and lengths."""

from collections.abc import Iterable
from typing import Any

from cluster.api.grammars.json_schema.patterns import relax_pattern

TYPES = "object", "array", "string", "number", "integer", "boolean", "null"
_SIZES = "minLength", "maxLength", "minItems", "maxItems"
_BOUNDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"
SCALAR_KEYWORDS = frozenset({"const", "enum", "format", "pattern", "multipleOf", *_SIZES, *_BOUNDS})

# llguidance holds a bound in a double and spells it without an exponent. A size, or the digits of
# a divisor, it holds in 32 bits.
_LEAST_BOUND, _HIGHEST_BOUND = 1e-15, 2**63 - 1024
_SIZE_LIMIT = 2**32


def common_types(schemas: Iterable[dict[str, Any]]) -> list[str]:
    """The types that all of them allow. Raises `ValueError`."""
    allowed = set(TYPES)
    for schema in schemas:
        named = schema.get("type", list(TYPES))
        names = named if isinstance(named, list) else [named]
        if not all(name in TYPES for name in names):
            raise ValueError(f"a type must be one of {', '.join(TYPES)}")
        allowed &= {*names, "integer"} if "number" in names else set(names)
    if "number" in allowed:
        allowed.remove("integer")
    return [name for name in TYPES if name in allowed]


def relax_scalars(schema: dict[str, Any]) -> dict[str, Any]:
    """A malformed value is kept, for llguidance to refuse."""
    kept = {keyword: value for keyword, value in schema.items() if keyword in SCALAR_KEYWORDS}
    # llguidance's idea of a format can rule out all that these allow, as a time with no zone.
    if kept.keys() & {"pattern", "enum", "const"}:
        kept.pop("format", None)
    for keyword, value in list(kept.items()):
        if keyword == "pattern" and isinstance(value, str):
            kept[keyword], _ = relax_pattern(value)
        elif type(value) in (int, float):
            if not _can_enforce(keyword, value):
                del kept[keyword]
            elif keyword in _SIZES and value == int(value):
                kept[keyword] = int(value)
    return kept


def _can_enforce(keyword: str, value: float) -> bool:
    if keyword in _BOUNDS:
        return value == 0 or _LEAST_BOUND <= abs(value) <= _HIGHEST_BOUND
    if keyword == "multipleOf":
        while value % 1 > 0:  # as llguidance finds its digits, with the same rounding errors
            value *= 10
        return value < _SIZE_LIMIT
    return keyword not in _SIZES or value < _SIZE_LIMIT
