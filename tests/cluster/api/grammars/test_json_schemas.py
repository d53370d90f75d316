"""Real schemas are taken, their grammars forbid no valid answer, and no broken one passes."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
import socket
import uuid
from itertools import combinations, product
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pydantic
import pytest
from jsonschema_specifications import REGISTRY
from pydantic import BaseModel, Field, TypeAdapter

from cluster.api.grammars.json_schema import checks
from cluster.api.protocol.errors import ApiError
from tests.support.schemas import allows, answer_matcher, arguments_matcher, fault_in, random_text

INT, TEXT, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}
DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 7))
DRAFT_2019 = "https://json-schema.org/draft/2019-09/schema"
ANNOTATIONS = {
    **dict.fromkeys(["title", "description", "$comment", "default"], "a"),
    **dict.fromkeys(["readOnly", "writeOnly", "deprecated"], False),
    "examples": [],
    "contentEncoding": "base64",
    "contentMediaType": "text/plain",
    "contentSchema": INT,
    "$vocabulary": {},
}


def having(**properties):
    return {"type": "object", "properties": properties}


def array(**keywords):
    return {"type": "array"} | keywords


def matching(pattern):
    return TEXT | {"pattern": pattern}


TREE = having(next={"$ref": "#/$defs/tree", "type": "object"}, n=INT)
# A schema, a value that fits it, and one that does not.
KEYWORDS = [
    (INT | ANNOTATIONS, 1, "a"),
    ({"enum": [1, "a"], "const": 1}, 1, "a"),
    (INT | {"minimum": 2, "maximum": 9, "multipleOf": 3}, 6, 7),
    ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, 0.5, 1),
    (INT | {"$schema": DRAFT_4, "id": "urn:a", "minimum": 0, "exclusiveMinimum": True}, 1, 0),
    (INT | {"minimum": -(2**63), "maximum": 2**63 - 1}, -5, 2**63),
    ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, 2.5, "a"),
    ({"type": "number", "multipleOf": 0.123456789}, 0, 1),
    (TEXT | {"minLength": 1, "maxLength": 2.0}, "é", "abc"),
    (TEXT | {"format": "a-format-of-ones-own"}, "a", 1),
    (matching(r"^(?=.*\d)(?!.*(x|\)))[a-z\d]{2,4}$"), "a1", "ab"),
    (matching(r"^.?(?<![a-z])foo\b"), " foo", "afoo"),
    (matching(r"^(a|b)\1$"), "aa", "ab"),
    (matching(r"^{[[a]{,2}}\Z"), "{[a}", "{b}"),
    (array(items=INT, minItems=2, maxItems=2, uniqueItems=True), [1, 2], [1, 1]),
    (array(prefixItems=[INT], items=TEXT), [1, "a"], [1, 2]),
    (array(items=[INT], additionalItems=False) | {"$schema": DRAFT_7}, [1], [1, 2]),
    (array(contains=INT, minContains=2, maxContains=2), [1, "a", 2], [1]),
    (array(prefixItems=[INT], unevaluatedItems=False), [1], [1, 2]),
    (array(contains=INT, unevaluatedItems=False), [1, 2], [1, "a"]),
    (having(a=INT) | {"required": ["a"], "additionalProperties": False}, {"a": 1}, {}),
    (having(a=INT, b=INT) | {"minProperties": 1, "maxProperties": 1}, {"b": 1}, {}),
    (having() | {"patternProperties": {"a": INT, "b": {"minimum": 2}}}, {"ab": 2}, {"ab": 1}),
    (
        having() | {"patternProperties": {"^(?!x)": INT}, "additionalProperties": TEXT},
        {"a": 1, "x": "b"},
        {"a": "b"},
    ),
    (having() | {"propertyNames": {"maxLength": 1}}, {"a": 1}, {"ab": 1}),
    (having() | {"dependentRequired": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
    (having() | {"dependentSchemas": {"a": having(b=INT)}}, {"b": ""}, {"a": 1, "b": ""}),
    (having() | {"$schema": DRAFT_7, "dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
    ({"allOf": [having(a=INT)], "unevaluatedProperties": False}, {"a": 1}, {"b": 1}),
    (
        {"anyOf": [having(a=INT), having(b=INT)], "unevaluatedProperties": False},
        {"a": 1, "b": 2},
        {"c": 1},
    ),
    ({"oneOf": [INT, {"type": "number", "minimum": 2}]}, 1, 2),
    ({"anyOf": [INT, TEXT], "oneOf": [TEXT, NULL]}, "a", 1),
    (INT | {"not": {"const": 1}}, 2, 1),
    (INT | {"if": {"minimum": 5}, "then": {"multipleOf": 2}, "else": {"const": 1}}, 6, 7),
    ({"$ref": "#/$defs/tree", "$defs": {"tree": TREE}}, {"next": {"n": 1}}, {"next": {"n": ""}}),
    (having(a={"$ref": "#"}) | {"allOf": [having(a={"$ref": "#"})]}, {"a": {}}, {"a": 1}),
    (having(a={"$ref": "#/$defs/no"}) | {"$defs": {"no": False}}, {}, {"a": 1}),
    (
        {"$schema": DRAFT_7, "$ref": "#/definitions/a", "maximum": 1, "definitions": {"a": INT}},
        2,
        "a",
    ),
    ({"$ref": "#a", "$defs": {"x": INT | {"$anchor": "a"}}}, 1, "a"),
    ({"$id": "urn:a", "$ref": "urn:b", "$defs": {"x": INT | {"$id": "urn:b"}}}, 1, "a"),
    (array(items={"$dynamicRef": "#a"}) | {"$dynamicAnchor": "a"}, [[]], [1]),
    (
        array(items={"$recursiveRef": "#"}) | {"$schema": DRAFT_2019, "$recursiveAnchor": True},
        [[]],
        [1],
    ),
    ({"$ref": DRAFT_7}, {"type": "null"}, {"type": 1}),
    ({"allOf": [{"anyOf": [{"required": [c]}, NULL]} for c in "abcdefghijklmnop"]}, None, {}),
]


def assert_agrees_with_jsonschema(schema, matcher):
    validator, rng = jsonschema.validators.validator_for(schema)(schema), random.Random(0)
    texts = [text for _ in range(8) if (text := random_text(matcher, rng))]
    assert texts
    for text in texts:
        assert (not fault_in(schema, text)) == validator.is_valid(json.loads(text)), text


@pytest.mark.filterwarnings("ignore:Possible nested set")
@pytest.mark.parametrize(("schema", "valid", "invalid"), KEYWORDS)
def test_each_keyword_is_taken_and_checked(schema, valid, invalid):
    matcher = answer_matcher(schema)
    assert allows(matcher, valid)
    assert not fault_in(schema, json.dumps(valid))
    assert "breaks" in fault_in(schema, json.dumps(invalid))
    assert_agrees_with_jsonschema(schema, matcher)


def test_those_are_all_the_keywords_of_drafts_4_to_2020_12():
    drafts = [REGISTRY.contents(uri) for uri in REGISTRY if "draft-03" not in uri]
    keywords = {keyword for draft in drafts for keyword in draft.get("properties", ())}
    used = json.dumps([schema for schema, _, _ in KEYWORDS])
    assert len(keywords) > 60 and not [k for k in keywords if f'"{k}":' not in used]


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: pydantic.PositiveInt


class Dog(BaseModel):
    kind: Literal["dog"]
    friends: list["Dog"] = Field([], description="Other dogs")


class Point(NamedTuple):
    x: int
    y: float


TYPES = [
    (set[int], {1, 2}),
    (frozenset[Color], frozenset([Color.RED])),
    (tuple[int, str], (1, "a")),
    (Point, Point(1, 2.5)),
    (dict[str, Any], {"a": [None]}),
    (dict[int, bool], {1: True}),
    (dict[Color, int], {Color.BLUE: 1}),
    (dict[uuid.UUID, int], {uuid.UUID(int=1): 1}),
    (dict[Annotated[str, Field(pattern="^a")], int], {"ab": 1}),
    (Annotated[Cat | Dog, Field(discriminator="kind")], Cat(kind="cat", lives=9)),
    (Dog | None, Dog(kind="dog", friends=[Dog(kind="dog")])),
    (decimal.Decimal, decimal.Decimal("1.50")),
    (Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)], decimal.Decimal("1.5")),
    (datetime.datetime, datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)),
    (datetime.date, datetime.date(2020, 1, 2)),
    (datetime.timedelta, datetime.timedelta(days=1)),
    (pathlib.Path, pathlib.Path("/a")),
    (bytes, b"a"),
    (pydantic.SecretStr, pydantic.SecretStr("a")),
    (pydantic.UUID4, uuid.UUID(int=1, version=4)),
    (pydantic.HttpUrl, pydantic.HttpUrl("https://example.com/a")),
    (ipaddress.IPv4Network, ipaddress.IPv4Network("10.0.0.0/8")),
    (pydantic.IPvAnyAddress, ipaddress.IPv6Address("::1")),
    (pydantic.JsonValue, {"a": 1}),
    (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], 7),
]


@pytest.mark.parametrize(("kind", "value"), TYPES, ids=lambda given: type(given).__name__)
def test_what_pydantic_makes_of_ordinary_types_is_taken(kind, value):
    model = pydantic.create_model("Answer", field=(kind, ...))
    schema, answer = model.model_json_schema(), TypeAdapter(kind).dump_python(value, mode="json")
    for matcher in answer_matcher(schema), arguments_matcher(schema):
        assert allows(matcher, {"field": answer})
    assert not fault_in(schema, json.dumps({"field": answer}))
    assert_agrees_with_jsonschema(schema, matcher)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "number", "multipleOf": 0.01}, 19.99, 0.001),
        (matching(r"^(?<word>\p{L}+)$"), "é", "1"),
        (matching(r"^[\w-.]\u{e9}[^]$"), "-é\n", "-e\n"),
        (array(items=[INT], additionalItems=False), [1], [1, 2]),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 0.5, 0),
        (having(a=INT | {"required": True}), {"a": 1}, {"a": ""}),
        (having() | {"propertyNames": {"enum": ["a", "b"]}}, {"b": 1}, {"c": 1}),
        (having() | {"propertyNames": matching("^a")}, {"ab": 1}, {"b": 1}),
        (having() | {"patternProperties": {"^x-": TEXT, r"^\d+$": INT}}, {"1": 1}, {"1": ""}),
        ({"anyOf": [{"not": {}}, INT]}, 1, "a"),  # zod's optional
    ],
)
def test_the_grammar_and_the_check_agree_on_what_real_schemas_mean(schema, valid, invalid):
    matcher = answer_matcher(schema)
    assert allows(matcher, valid) and not fault_in(schema, json.dumps(valid))
    assert not allows(matcher, invalid) and "breaks" in fault_in(schema, json.dumps(invalid))


A, AB, AX = {"a": 1}, {"a": 1, "b": 2}, {"a": 1, "x": 2}


@pytest.mark.parametrize(
    ("schema", "allowed", "invented"),
    [
        (having(a=INT), A, AX),
        (having(o=having(a=INT)), {"o": A}, {"o": AX}),
        (having(o=array(items=having(a=INT))), {"o": [A]}, {"o": [AX]}),
        (having(o={"$ref": "#/$defs/a"}) | {"$defs": {"a": having(a=INT)}}, {"o": A}, {"o": AX}),
        ({"allOf": [{"$ref": "#/$defs/a"}, having(b=INT)], "$defs": {"a": having(a=INT)}}, AB, AX),
        (having(a=INT) | {"oneOf": [having(b=INT), having(c=INT)]}, AB, AX),
        (having(a=INT) | {"if": having(a={"const": 1}), "then": having(b=INT)}, AB, AX),
        (having(a=INT) | {"dependentRequired": {"a": ["b"]}}, AB, AX),
        (having(a=INT) | {"required": ["b"]}, AB, AB | AX),
        (having(a=INT) | {"patternProperties": {"^b": INT}}, AB, AX),
        (having(a=INT) | {"additionalProperties": INT}, AX, {"x": ""}),
        (having(a=INT) | {"additionalProperties": True}, AX, []),
        (having(a=INT) | {"unevaluatedProperties": INT}, AX, []),
        (having(o={"type": "object"}), {"o": AX}, AX),
        (having(), AX, []),
    ],
)
def test_a_call_has_only_the_arguments_that_its_schema_lists(schema, allowed, invented):
    matcher = arguments_matcher({"type": "object"} | schema)
    assert allows(matcher, allowed) and not allows(matcher, invented)


def test_an_answer_may_have_unlisted_properties_unless_the_request_forbids_them():
    assert allows(answer_matcher(having(a=INT)), AX)
    options = {"json": having(a=INT), "disable_additional_properties": True}
    assert not allows(answer_matcher(structured_outputs=options), AX)


def test_a_count_of_properties_forbids_no_object_that_has_it():
    values = [dict.fromkeys(names, 1) for n in range(5) for names in combinations("abcx", n)]
    for fewest, most, required, others in product(range(3), (2, 9), ([], ["a"]), (True, False)):
        schema = having(a=INT, b=INT, c=INT) | {"minProperties": fewest, "maxProperties": most}
        schema |= {"required": required, "additionalProperties": others}
        matcher, validator = answer_matcher(schema), jsonschema.Draft202012Validator(schema)
        assert all(allows(matcher, value) for value in values if validator.is_valid(value)), schema


def test_no_reference_is_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        remote = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/a.json"}
        for schema in remote, {"not": remote}:
            with pytest.raises(ApiError, match="none is fetched"):
                answer_matcher(schema)
        assert "cannot be checked" in fault_in({"$dynamicRef": remote["$ref"]}, "1")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


DOUBLING = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (matching("^(?=(a+)+$)"), "a" * 80 + "b"),
        ({"$ref": "#/$defs/0", "$defs": DOUBLING | {"60": INT}}, 1),
    ],
    ids=["pattern", "references"],
)
def test_a_check_that_would_never_end_runs_out_of_time(monkeypatch, schema, value):
    assert allows(answer_matcher(schema), value)
    with monkeypatch.context() as patch:
        patch.setattr(checks, "MAX_CHECK_S", 0.1)
        assert "within 0.1 s" in fault_in(schema, json.dumps(value))
    assert not fault_in(INT, "1")


def test_a_validator_that_has_died_is_replaced():
    child = checks._ValidatorProcess()
    job = json.dumps([checks.MAX_CHECK_S, {"key": "{}"}, [["it", "key", "1"]]]).encode()
    child.started().kill()
    assert "" in (child.ask(job), child.ask(job))
    child._close(child.started())


def test_a_schema_that_multiplies_without_bound_is_refused():
    states = {
        str(n): having(a={"$ref": f"#/$defs/{n + 1}"}, b={"$ref": f"#/$defs/{n + 1}"})
        for n in range(1, 40)
    }
    start = {"$ref": "#/$defs/0"}
    states |= {"0": having(a={"allOf": [start, {"$ref": "#/$defs/1"}]}, b=start), "40": having()}
    with pytest.raises(ApiError, match="too many ways"):
        answer_matcher(start | {"$defs": states})
