"""The limits on the size and depth of a client's JSON."""

import json
import random

import pytest

from cluster.api.protocol import bounded_json
from cluster.api.protocol.bounded_json import MAX_COMPOSITES, MAX_NESTING, MAX_VALUES, json_object


def nested(depth):
    return '{"a": ' * depth + "1" + "}" * depth


def listing(value, count):
    return '{"a": [' + ",".join([value] * count) + "]}"


@pytest.mark.parametrize(
    ("text_of", "most", "reason"),
    [
        (nested, MAX_NESTING, "nested more than 64"),
        (lambda count: listing("null", count), MAX_VALUES - 1, "values"),
        (lambda count: listing("[]", count), MAX_COMPOSITES - 3, "arrays"),
        (lambda count: listing('""', count), MAX_COMPOSITES - 3, "strings"),
    ],
)
def test_json_past_a_limit_is_refused_before_it_is_built(monkeypatch, text_of, most, reason):
    assert json_object(text_of(most))["a"]
    monkeypatch.delattr(bounded_json, "_decode")
    with pytest.raises(ValueError, match=reason):
        json_object(text_of(most + 1))


@pytest.mark.parametrize("slice_characters", [1, 2, 3, 7, 1000])
def test_brackets_in_strings_do_not_count_wherever_a_slice_ends(monkeypatch, slice_characters):
    monkeypatch.setattr(bounded_json, "SLICE_CHARACTERS", slice_characters)
    monkeypatch.setattr(bounded_json, "MAX_NESTING", 3)
    rng = random.Random(0)
    for _ in range(100):
        a, b, c = ("".join(rng.choices('\\\\"[]{},\n', k=rng.randrange(8))) for _ in range(3))
        assert json_object(json.dumps(data := {a: [b, {c: a}]})) == data
        with pytest.raises(ValueError, match="nested"):
            json_object(json.dumps({a: [b, {c: [a]}]}))
