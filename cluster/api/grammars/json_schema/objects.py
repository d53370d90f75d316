"""Which members an object may have, under all the subschemas that apply to it."""

from dataclasses import dataclass, field
from typing import Any

from cluster.api.grammars.json_schema.parts import SchemaWalker, Subschema
from cluster.api.grammars.json_schema.patterns import are_disjoint, relax_pattern

# These may ask for further members, depending on what else the object has.
_CONDITIONS = frozenset({"if", "dependentSchemas", "dependentRequired", "dependencies"})
_DYNAMIC = frozenset({"$dynamicRef", "$recursiveRef"})
_UNLISTED = "additionalProperties", "unevaluatedProperties", "propertyNames"
_COUNTS = "minProperties", "maxProperties"
OBJECT_KEYWORDS = (
    _CONDITIONS | _DYNAMIC | {"properties", "patternProperties", "required", *_UNLISTED, *_COUNTS}
)
_COUNT_LIMIT = 2**32  # llguidance's


@dataclass
class Members:
    """The members that an object may have.

    Each list of subschemas applies to one member's value. An empty one allows anything.
    """

    required: list[str]
    properties: dict[str, list[Subschema]]
    patterns: dict[str, list[Subschema]] = field(default_factory=dict)
    others: list[Subschema] = field(default_factory=list)


def members_of(
    walker: SchemaWalker, parts: list[Subschema], unions: list[tuple[Subschema, str]], closed: bool
) -> Members:
    """`unions` are those of `parts` that the grammar leaves out. For `closed`, see `relax`."""
    schemas = [part.schema for part in parts]
    required = list(dict.fromkeys(name for schema in schemas for name in _required(schema)))
    listed = [name for schema in schemas for name in schema.get("properties", {})]
    is_sealed = any(schema.get("unevaluatedProperties") is False for schema in schemas)
    names = listed + required
    if is_sealed and not closed:  # it may match several branches, each of which adds members
        unions = unions + [(part, "anyOf") for part in parts if "anyOf" in part.schema]
    if closed or is_sealed:
        unenforced = _unenforced(walker, parts, unions)
        listed += (name for schema in unenforced for name in schema.get("properties", {}))
        mentioned = [name for schema in schemas + unenforced for name in _mentioned(schema)]
        closed = (is_sealed or bool(listed)) and not (
            any(_allows_unlisted(schema, len({*mentioned})) for schema in schemas + unenforced)
            or any("patternProperties" in schema for schema in unenforced)
        )
        names += mentioned if closed else ()
    walker.spend(len(names) * len(parts) // 2)
    members = Members(required, {name: _applied(walker, parts, name) for name in names})
    members.others = _applied(walker, parts, None)
    if patterned := [part for part in parts if part.schema.get("patternProperties")]:
        if len(patterned) > 1 or not _add_patterns(walker, patterned[0], members):
            return members
    elif not closed:
        _restrict_names(walker, parts, members)
    if closed:
        members.others = [walker.child(parts[0], False)]
    return members


def member_counts(schemas: list[dict[str, Any]], relaxed: dict[str, Any]) -> dict[str, int]:
    """The bounds on the number of members that llguidance can enforce for the `relaxed` object."""
    fewest = int(max([0, *(schema.get("minProperties", 0) for schema in schemas)]))
    most = int(min([_COUNT_LIMIT, *(s.get("maxProperties", _COUNT_LIMIT) for s in schemas)]))
    required = len(relaxed.get("required", ()))
    # Of optional members that are listed, it can count only to one, and only if no other may come.
    if len(relaxed.get("properties", ())) > required:
        if relaxed.get("additionalProperties") is not False or "patternProperties" in relaxed:
            return {}
        fewest = required + 1 if fewest > required else 0
        most = most if most == required + 1 else _COUNT_LIMIT
    counts = {"minProperties": fewest} if fewest else {}
    return counts | {"maxProperties": most} if most < _COUNT_LIMIT else counts


def _applied(walker: SchemaWalker, parts: list[Subschema], name: str | None) -> list[Subschema]:
    """What is sure to apply to the member `name`, or to one that nothing lists."""
    applied = []
    for part in parts:
        if name in (properties := part.schema.get("properties", {})):
            applied.append(walker.child(part, properties[name]))
        elif "additionalProperties" in part.schema and not part.schema.get("patternProperties"):
            applied.append(walker.child(part, part.schema["additionalProperties"]))
    return applied


def _add_patterns(walker: SchemaWalker, part: Subschema, members: Members) -> bool:
    """Whether the grammar can tell which names match. If not, any of the values will do."""
    values = part.schema["patternProperties"]
    walker.spend(sum(1 + len(pattern) // 16 for pattern in values))
    rest = part.schema.get("additionalProperties", True)
    relaxed = [relax_pattern(pattern) for pattern in values]
    if not all(is_exact for _, is_exact in relaxed):
        members.others.append(walker.child(part, {"anyOf": [*values.values(), rest]}))
        return False
    by_pattern = dict(zip((pattern for pattern, _ in relaxed), values.values(), strict=True))
    if not are_disjoint(list(by_pattern)):  # llguidance refuses those that overlap
        either = "|".join(f"({pattern})" for pattern in by_pattern)
        by_pattern = {either: {"anyOf": list(by_pattern.values())}}
    for pattern, value in by_pattern.items():
        members.patterns[pattern] = [walker.child(part, value), *members.others]
    members.others.append(walker.child(part, rest))
    return True


def _restrict_names(walker: SchemaWalker, parts: list[Subschema], members: Members) -> None:
    """Enforces a `propertyNames` that lists the names or has a pattern, as a typed map's does."""
    rules = [
        walker.child(part, part.schema["propertyNames"])
        for part in parts
        if "propertyNames" in part.schema
    ]
    for rule in walker.conjuncts(rules)[0]:
        if isinstance(names := rule.schema.get("enum"), list):
            walker.spend(len(names))
            allowed = {name: members.others for name in names if isinstance(name, str)}
            members.properties = members.properties | allowed | members.properties
        elif isinstance(pattern := rule.schema.get("pattern"), str) and not members.properties:
            walker.spend(len(pattern) // 16)
            members.patterns[relax_pattern(pattern)[0]] = members.others
        else:
            continue
        members.others = [walker.child(rule, False)]
        return


def _unenforced(
    walker: SchemaWalker, parts: list[Subschema], unions: list[tuple[Subschema, str]]
) -> list[dict[str, Any]]:
    """The subschemas that may apply to the object too, although the grammar has none of them."""
    left_out = [(part, {keyword: part.schema[keyword]}) for part, keyword in unions]
    for part in parts:
        keywords = (_CONDITIONS | {"then", "else"}).intersection(part.schema)
        left_out += ((part, {keyword: part.schema[keyword]}) for keyword in sorted(keywords))
    return list(walker.reachable([walker.child(*one) for one in left_out], in_place=True))


def _required(schema: dict[str, Any]) -> list[str]:
    """Many schemas still say `"required": true` in a property, as draft 3 did."""
    names = schema.get("required")
    return (names if isinstance(names, list) else []) + [
        name
        for name, value in schema.get("properties", {}).items()
        if isinstance(value, dict) and value.get("required") is True
    ]


def _mentioned(schema: dict[str, Any]) -> list[str]:
    names = [*schema.get("properties", {}), *_required(schema)]
    for keyword in "dependentRequired", "dependencies":
        for needed in schema.get(keyword, {}).values():
            names += needed if isinstance(needed, list) else ()
    return names


def _allows_unlisted(schema: dict[str, Any], listed: int) -> bool:
    return (
        any(schema.get(keyword, False) is not False for keyword in _UNLISTED)
        or not _DYNAMIC.isdisjoint(schema)
        or schema.get("minProperties", 0) > listed
    )
