"""Where llguidance reads a schema in its own way, the grammar still allows what is valid."""

import json

import pytest

from tests.support.schemas import accepts, allows, answer_matcher, fault_in

ONE = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string", "format": "time", "pattern": "^[0-9]{2}:[0-9]{2}$"}, "09:30"),
        ({"format": "date-time", "enum": ["2020-01-01T09:30"]}, "2020-01-01T09:30"),
        ({"type": "string", "pattern": r"^[a-z\s-_]+$"}, "a-b _"),
        ({"type": "string", "pattern": r"^[_-\d]+$"}, "_-1"),
        ({"type": "number", "minimum": 0, "maximum": 2**63 - 1}, 1.5),
        ({"type": "number", "exclusiveMinimum": 5e-324}, 1.5),
    ],
)
def test_what_llguidance_reads_otherwise_is_left_to_the_check(schema, value):
    assert allows(answer_matcher(schema), value) and not fault_in(schema, json.dumps(value))


def test_a_pattern_for_whitespace_is_honoured():
    matcher = answer_matcher(structured_outputs={"json": ONE, "whitespace_pattern": r"\n"})
    assert accepts(matcher, b'{\n"a":1}') and not accepts(matcher, b'{"a": 1}')
