"""`/v1/score` over scripted workers, whose labels have the logprobs -1, -2 and so on."""

from math import e

import pytest

from tests.support.api import SCORE
from tests.support.scripted_api import ScriptedApi

BODY = {"query": [1, 2], "items": [[3], [4]], "label_token_ids": [5, 6]}


@pytest.mark.parametrize(
    ("apply_softmax", "scores"), [(False, [1 / e, 1 / e**2]), (True, [e / (e + 1), 1 / (e + 1)])]
)
def test_each_item_has_a_probability_for_each_label(model, apply_softmax, scores):
    _, answer = ScriptedApi(model).call(SCORE, BODY | {"apply_softmax": apply_softmax})
    assert answer["scores"] == [pytest.approx(scores)] * 2


@pytest.mark.parametrize(
    ("item_first", "prompts", "tokens"), [(False, [[1, 2]], 4), (True, [[3], [4]], 6)]
)
def test_items_share_the_query_unless_they_come_first(model, item_first, prompts, tokens):
    api = ScriptedApi(model)
    _, answer = api.call(SCORE, BODY | {"item_first": item_first})
    assert [request.prompt.tokens for request in api.gateway.submitted] == prompts
    assert answer["usage"]["prompt_tokens"] == tokens
