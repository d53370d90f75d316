"""From any JSON Schema to one that llguidance can enforce, and that allows no less.

What is left out, such as `not`, `if` and `uniqueItems`, is checked on the finished answer.
`allOf`, `$ref` and the keywords beside `anyOf` are merged here, since llguidance cannot merge
recursive schemas, and only the merged schema shows which properties an object lists.
"""

import contextlib
from typing import Any

from cluster.api.grammars.json_schema.objects import OBJECT_KEYWORDS, member_counts, members_of
from cluster.api.grammars.json_schema.parts import IN_PLACE, SchemaWalker, Subschema, TooComplex
from cluster.api.grammars.json_schema.scalars import (
    SCALAR_KEYWORDS,
    TYPES,
    common_types,
    relax_scalars,
)

Schema = dict[str, Any] | bool

MAX_BRANCHES = 256  # into which the unions that apply to one value are multiplied out
BASE_STEPS = 400
CHARACTERS_PER_STEP = 3  # so that the work is in proportion to the schema

_UNIONS = "anyOf", "oneOf"
_ARRAY_KEYWORDS = frozenset({"items", "prefixItems", "unevaluatedItems"})
_COMPOSITE = OBJECT_KEYWORDS | _ARRAY_KEYWORDS | {*_UNIONS}
_CONSTRAINTS = _COMPOSITE | SCALAR_KEYWORDS | {"type"}


def relax(schema: dict[str, Any], characters: int, closed: bool) -> dict[str, Any]:
    """Relax a schema whose JSON has that many `characters`. Raises `ValueError`.

    If `closed`, an object that lists properties has no others, unless its schema says so.
    """
    steps = BASE_STEPS + characters // CHARACTERS_PER_STEP
    walker = SchemaWalker(schema, steps)
    for _ in walker.reachable([walker.root], in_place=False):
        pass  # a broken reference is refused now, even under a keyword that is left out
    with contextlib.suppress(TooComplex):
        return _Relaxer(SchemaWalker(schema, steps), closed, MAX_BRANCHES).run()
    return _Relaxer(SchemaWalker(schema, steps), closed, max_branches=0).run()


class _Relaxer:
    """One pass over a schema, which merges its subschemas and collects its definitions."""

    def __init__(self, walker: SchemaWalker, closed: bool, max_branches: int) -> None:
        self._walker, self._closed, self._max_branches = walker, closed, max_branches
        # By the ids of the subschemas that are merged. The parts keep those ids in use.
        self._references: dict[tuple[int, ...], dict[str, Any]] = {}
        self._definitions: list[tuple[dict[str, Any], list[Subschema]]] = []

    def run(self) -> dict[str, Any]:
        root = self._relaxed([self._walker.root], is_shared=False)
        definitions = {}
        # The list grows meanwhile. Recursion would overflow on a long chain of references.
        for number, (reference, parts) in enumerate(self._definitions):
            merged = self._merged(parts, frozenset(), self._max_branches)
            if merged is False:  # llguidance refuses a reference to it, even an optional one
                del reference["$ref"]
                reference["allOf"] = [False]
            else:
                definitions[str(number)] = merged
        whole = root if isinstance(root, dict) else {"allOf": [root]}
        return whole | {"$defs": definitions} if definitions else whole

    def _relaxed(self, parts: list[Subschema], is_shared: bool) -> Schema:
        """The schema for a value to which all of `parts` apply, or a reference to it."""
        parts, has_reference = self._walker.conjuncts(parts)
        if any(part.allows_nothing for part in parts):
            return False
        parts = [part for part in parts if not _CONSTRAINTS.isdisjoint(part.schema)]
        is_composite = any(not _COMPOSITE.isdisjoint(part.schema) for part in parts)
        # Merged scalars may allow nothing, which only llguidance can tell, so they stay inline.
        may_be_large = is_composite or (len(parts) == 1 and "enum" in parts[0].schema)
        if not (may_be_large and (has_reference or is_shared)):
            return self._merged(parts, frozenset(), self._max_branches)
        key = tuple(id(part.schema) for part in parts)
        if key not in self._references:
            self._references[key] = {"$ref": f"#/$defs/{len(self._definitions)}"}
            self._definitions.append((self._references[key], parts))
        return self._references[key]

    def _merged(
        self, parts: list[Subschema], chosen: frozenset[tuple[int, str]], room: int
    ) -> Schema:
        """`chosen` are the unions of which `parts` has a branch; `room` is for more branches."""
        self._walker.spend(len(parts))
        unions = [
            (part, keyword)
            for part in parts
            for keyword in _UNIONS
            if keyword in part.schema and (id(part.schema), keyword) not in chosen
        ]
        for part, keyword in unions:
            branches = [self._walker.child(part, one) for one in part.schema[keyword]]
            self._walker.spend(len(branches))
            if len(parts) == 1 and _CONSTRAINTS.intersection(part.schema) == {keyword}:
                return _any_of([self._relaxed([one], is_shared=False) for one in branches])
            if len(branches) <= room or (room and not chosen):
                chosen |= {(id(part.schema), keyword)}
                room //= len(branches) or 1
                return _any_of([self._branch(parts, one, chosen, room) for one in branches])
        return self._plain(parts, unions, is_shared=bool(chosen))

    def _branch(
        self,
        parts: list[Subschema],
        branch: Subschema,
        chosen: frozenset[tuple[int, str]],
        room: int,
    ) -> Schema:
        added, _ = self._walker.conjuncts([branch])
        if any(part.allows_nothing for part in added):
            return False
        merged = {id(part.schema): part for part in parts + added}
        return self._merged(list(merged.values()), chosen, room)

    def _plain(
        self, parts: list[Subschema], unions: list[tuple[Subschema, str]], is_shared: bool
    ) -> Schema:
        """Merge the parts without their `unions`, for which there was no room."""
        schemas = [part.schema for part in parts]
        if not (types := common_types(schemas)):
            return False
        plain: dict[str, Any] = {} if len(types) == len(TYPES) - 1 else {"type": types}
        self._walker.spend(sum(len(str(schema.get("pattern", ""))) // 16 for schema in schemas))
        if not any("const" in schema or "enum" in schema for schema in schemas):
            if "object" in types:
                plain |= self._object(parts, unions, is_shared)
            if "array" in types:
                plain |= self._array(parts, is_shared)
        listed = plain.get("properties", {})
        if types == ["object"] and any(listed.get(n) is False for n in plain.get("required", ())):
            return False
        plain |= member_counts(schemas, plain)
        scalars = [kept for schema in schemas if (kept := relax_scalars(schema))]
        if len(scalars) > 1:
            return plain | {"allOf": scalars}
        return (plain | scalars[0] if scalars else plain) or True

    def _object(
        self, parts: list[Subschema], unions: list[tuple[Subschema, str]], is_shared: bool
    ) -> dict[str, Any]:
        members = members_of(self._walker, parts, unions, self._closed)
        named = {"properties": members.properties, "patternProperties": members.patterns}
        keywords: dict[str, Any] = {
            keyword: {key: self._relaxed(value, is_shared) for key, value in values.items()}
            for keyword, values in named.items()
            if values
        }
        if members.required:
            keywords["required"] = members.required
        if members.others:
            keywords["additionalProperties"] = self._relaxed(members.others, is_shared)
        return keywords

    def _array(self, parts: list[Subschema], is_shared: bool) -> dict[str, Any]:
        shapes = [(part, *_items_of(part.schema, is_alone=len(parts) == 1)) for part in parts]
        length = max((len(first) for _, first, _ in shapes), default=0)

        def item(at: int) -> Schema:
            self._walker.spend(len(shapes))
            applied = [
                self._walker.child(part, first[at] if at < len(first) else rest)
                for part, first, rest in shapes
            ]
            return self._relaxed(applied, is_shared or (length > 0 and len(parts) > 1))

        keywords: dict[str, Any] = {"prefixItems": list(map(item, range(length)))} if length else {}
        if any(rest is not True for _, _, rest in shapes):
            keywords["items"] = item(length)
        return keywords


def _items_of(schema: dict[str, Any], is_alone: bool) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and that of the rest, in any draft's spelling."""
    rest = True
    if is_alone and schema.keys().isdisjoint({"contains", "$ref", "$dynamicRef", *IN_PLACE}):
        rest = schema.get("unevaluatedItems", True)
    if isinstance(items := schema.get("items", rest), list):
        return items, schema.get("additionalItems", rest)
    return schema.get("prefixItems", []), items


def _any_of(branches: list[Schema]) -> Schema:
    flat: list[Schema] = []
    for branch in branches:
        if isinstance(branch, dict):
            flat += branch.get("anyOf", [branch])
        elif branch:
            return True
    return {"anyOf": flat} if flat else False
