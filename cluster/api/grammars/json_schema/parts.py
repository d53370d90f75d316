"""Walking a client's schema: its references, and the subschemas that apply to one value."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from referencing import Registry, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT4, DRAFT6, DRAFT7, DRAFT202012, specification_with

if TYPE_CHECKING:
    from referencing._core import Resolver

# The keywords whose subschemas apply to the value itself, and those for what is inside it.
IN_PLACE = (
    *("allOf", "anyOf", "oneOf", "if", "then", "else"),
    *("dependentSchemas", "dependencies"),
)
_OTHERS = (
    *("not", "properties", "patternProperties", "additionalProperties", "propertyNames"),
    *("items", "prefixItems", "additionalItems", "contains"),
    *("unevaluatedProperties", "unevaluatedItems"),
)
_BY_NAME = "properties", "patternProperties", "dependentSchemas", "dependencies"
_NOTHING: dict[str, Any] = {"not": {}}
_ANYTHING: dict[str, Any] = {}


class TooComplex(ValueError):
    """Walking the schema has used up its budget of steps."""


class Subschema(NamedTuple):
    """A subschema, with the base that its references are resolved against."""

    schema: dict[str, Any]
    resolver: "Resolver[Any]"

    @property
    def allows_nothing(self) -> bool:
        return self.schema.get("not") in (True, {}) or self.schema.get("enum") == []


class SchemaWalker:
    """Walks one schema, within a budget of steps. Its registry can fetch nothing."""

    def __init__(self, schema: dict[str, Any], steps: int) -> None:
        self._steps = steps
        dialect = str(schema.get("$schema"))
        self._draft: Specification[Any] = specification_with(dialect, default=DRAFT202012)
        self._ignores_siblings = self._draft in (DRAFT4, DRAFT6, DRAFT7)  # of a `$ref`
        resource = self._draft.create_resource(schema)
        registry: Registry[Any] = Registry().with_resource(resource.id() or "", resource)
        # Once, or each reference to an anchor would do it. It fails on a schema that mixes
        # drafts, whose pointers can still be followed.
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            # The root comes last, since generators often repeat its id in subschemas.
            registry = registry.crawl().with_resource(resource.id() or "", resource)
        self.root = Subschema(schema, registry.resolver(resource.id() or ""))

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise TooComplex("its subschemas combine in too many ways")

    def child(self, parent: Subschema, schema: object) -> Subschema:
        """A subschema of `parent`. Raises `ValueError` if `schema` is no schema."""
        if isinstance(schema, bool):
            return Subschema(_ANYTHING if schema else _NOTHING, parent.resolver)
        if not isinstance(schema, dict):
            raise ValueError("a subschema must be an object or a boolean")
        if not isinstance(schema.get("$id", schema.get("id")), str):
            return Subschema(schema, parent.resolver)
        return Subschema(
            schema, parent.resolver.in_subresource(self._draft.create_resource(schema))
        )

    def conjuncts(self, parts: Iterable[Subschema]) -> tuple[list[Subschema], bool]:
        """The parts with all that `allOf` and `$ref` add, and whether there was a `$ref`.

        They come in the order in which the schema lists their properties.
        """
        found: list[Subschema] = []
        seen: set[int] = set()
        has_reference = False
        stack = [(part, False) for part in parts][::-1]
        while stack:
            part, is_expanded = stack.pop()
            if is_expanded:
                found.append(part)
            elif id(schema := part.schema) not in seen:
                self.spend(1 + len(schema) // 8)
                seen.add(id(schema))
                has_reference |= "$ref" in schema
                stack += reversed(list(self._expansion(part)))
        return found, has_reference

    def reachable(self, parts: Iterable[Subschema], in_place: bool) -> Iterator[dict[str, Any]]:
        """Every subschema that these may apply, or only those for the same value."""
        keywords = IN_PLACE if in_place else IN_PLACE + _OTHERS
        stack, seen = list(parts), set()
        while stack:
            if id(schema := (part := stack.pop()).schema) in seen:
                continue
            self.spend(1)
            seen.add(id(schema))
            yield schema
            if "$ref" in schema:
                stack.append(self.target(part))
            for keyword in filter(schema.__contains__, keywords):
                value = schema[keyword]
                if keyword in _BY_NAME and isinstance(value, dict):
                    value = list(value.values())
                values = value if isinstance(value, list) else [value]
                stack += (self.child(part, one) for one in values if isinstance(one, dict))

    def target(self, part: Subschema) -> Subschema:
        """The subschema that the `$ref` of `part` names. Raises `ValueError`."""
        reference = part.schema["$ref"]
        if not isinstance(reference, str):
            raise ValueError("a $ref must be a string")
        try:
            resolved = part.resolver.lookup(reference)
        except (Unresolvable, AttributeError, TypeError, ValueError) as error:
            if reference.partition("://")[2].startswith("json-schema.org/"):
                return self.child(part, True)  # the validator has a copy of each draft's own
            raise ValueError(
                f"the $ref {reference[:200]!r} names nothing in the schema, and none is fetched"
            ) from error
        if isinstance(resolved.contents, dict):
            return Subschema(resolved.contents, resolved.resolver)
        return self.child(part, resolved.contents)

    def _expansion(self, part: Subschema) -> Iterator[tuple[Subschema, bool]]:
        schema = part.schema
        if "$ref" in schema and self._ignores_siblings:
            yield self.target(part), False
            return
        for keyword, value in schema.items():
            if keyword == "$ref":
                yield self.target(part), False
            elif keyword == "allOf":
                self.spend(len(value))
                yield from ((self.child(part, one), False) for one in value)
            elif keyword == "properties":
                yield part, True
        if "properties" not in schema:
            yield part, True
