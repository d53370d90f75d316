"""An answer that breaks its schema is an error, whatever the grammar let through."""

import pytest

from tests.support.api import CHAT, COMPLETIONS

HELLO = [{"role": "user", "content": "Hello"}]
# The grammar can only write what `not` forbids.
NEVER = {"type": "object", "properties": {"a": {"const": 1, "not": {"const": 1}}}}
NEVER |= {"required": ["a"], "additionalProperties": False}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, {"prompt": "a", "guided_json": NEVER}),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": NEVER}}}),
        (
            CHAT,
            {
                "tools": [{"function": {"name": "f", "parameters": NEVER}}],
                "tool_choice": "required",
                "parallel_tool_calls": False,
            },
        ),
    ],
)
def test_an_answer_that_breaks_its_schema_is_an_error_streamed_or_not(api, path, fields):
    body = ({} if path == COMPLETIONS else {"messages": HELLO}) | {"max_tokens": 60} | fields
    status, answer = api.call(path, body)
    assert status == 400 and "breaks `not` in its schema at $.a" in answer["error"]["message"]
    status, events = api.call(path, body | {"stream": True})
    *chunks, last = events if status == 200 else [events]
    assert last == answer and not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)
    status, cut = api.call(path, body | {"max_tokens": 3})
    assert (status, cut["choices"][0]["finish_reason"]) == (200, "length")
    api.wait_until_clean()


def test_a_stop_token_cannot_pass_an_answer_off_as_whole(api):
    body = {"prompt": "a", "guided_json": NEVER, "stop_token_ids": [ord(":")]}
    status, answer = api.call(COMPLETIONS, body)
    assert status == 400 and "not whole JSON" in answer["error"]["message"]
