"""Whatever the API admits for a model with a window in every layer is answered."""

import pytest

from tests.support.api import COMPLETIONS, SCORE, LocalServer
from tests.support.models import family, prompt_of, save_model
from tests.support.reference import assert_same

CONTEXT = 2048


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    config = family("mistral", sliding_window=512, max_position_embeddings=CONTEXT)
    save_model(config, folder := tmp_path_factory.mktemp("windowed"))
    # Room for a window and a step, and not for a long prompt.
    server = LocalServer(str(folder), max_batch_tokens=256, kv_cache_tokens=1024)
    yield server
    server.wait_until_clean()
    server.close()


@pytest.mark.parametrize(("length", "max_tokens"), [(1300, 1), (1300, 0), (CONTEXT, 0), (600, 2)])
def test_echo_with_logprobs(api, length, max_tokens):
    prompt = prompt_of(length)
    (choice,) = api.complete(prompt, echo=True, max_tokens=max_tokens)["choices"]
    tokens, logprobs = prompt[1:] + choice["token_ids"], choice["logprobs"]["token_logprobs"]
    assert_same(api.model, prompt[:1], tokens, logprobs[1:], False)


def test_prompt_logprobs_with_beams(api):
    body = {"prompt": prompt_of(1300, 1), "prompt_logprobs": 1, "use_beam_search": True}
    status, answer = api.call(COMPLETIONS, body | {"max_tokens": 2})
    assert status == 200 and len(answer["choices"][0]["prompt_logprobs"]) == 1300


@pytest.mark.parametrize("item_first", [False, True])
def test_scores(api, item_first):
    body = {"query": prompt_of(400), "items": [prompt_of(450), [5]], "label_token_ids": [1]}
    status, answer = api.call(SCORE, body | {"item_first": item_first})
    assert status == 200 and len(answer["scores"]) == 2
