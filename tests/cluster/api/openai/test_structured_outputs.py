"""A schema in another place than OpenAI's is enforced or refused, and never dropped."""

import pytest

from cluster.api.protocol.errors import ApiError
from tests.support.schemas import allows, answer_matcher

ONE = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}


@pytest.mark.parametrize(
    "form",
    [
        {"type": "json_object", "schema": ONE},
        {"type": "json_object", "json_schema": {"schema": ONE}},
        {"type": "json_schema", "schema": ONE},
        {"type": "json_schema", "json_schema": {"name": "x"}, "schema": ONE},
    ],
)
def test_a_schema_in_another_servers_place_is_enforced(form):
    matcher = answer_matcher(response_format=form)
    assert allows(matcher, {"a": 1}) and not allows(matcher, {})


@pytest.mark.parametrize(
    ("fields", "hint"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": ONE}}, "json_schema.schema"),
        ({"response_format": {"type": "json_object", "json_schema": ONE}}, "json_schema.schema"),
        ({"response_format": ONE | {"type": "json_object"}}, "json_schema.schema"),
        ({"response_format": {"type": "json_object", "value": ONE}}, "json_schema.schema"),
        ({"structured_outputs": {"json_object": True, "format": ONE}}, "belongs in json"),
        ({"response_format": {"type": "text", "schema": ONE}}, "the type json_schema"),
        ({"structured_outputs": {"json_schema": ONE}}, "belongs in json"),
        ({"structured_outputs": {"json_object": True, "schema": ONE}}, "belongs in json"),
        ({"structured_outputs": ONE}, "belongs in json"),
    ],
)
def test_a_misplaced_schema_is_refused_with_its_place(fields, hint):
    with pytest.raises(ApiError, match=hint):
        answer_matcher(**fields)
