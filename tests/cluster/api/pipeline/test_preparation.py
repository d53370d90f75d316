"""A neutral request becomes the workers' requests, with no body of any API."""

import pytest

from cluster.api.pipeline.preparation import prepare_generation
from cluster.api.protocol.conversation import Conversation
from cluster.api.protocol.errors import ApiError
from cluster.api.protocol.requests import (
    FieldNames,
    GenerationRequest,
    SamplingOptions,
    StopOptions,
    StructuredOutput,
)
from tests.support.models import BOS, CONTEXT, EOS
from tests.support.scripted_api import decode_worker, served_model


def prepare(model, **fields):
    return prepare_generation(GenerationRequest(**fields), model, [decode_worker()]).worker_requests


def saying(text):
    return Conversation(messages=[{"role": "user", "content": text}])


def test_each_prompt_is_a_request_and_a_conversation_is_one(model):
    requests = prepare(model, prompts=["ab", [5]], add_special_tokens=True, cache_salt="salt")
    assert [request.prompt.tokens for request in requests] == [[BOS, *b"ab"], [5]]
    assert {request.prompt.salt for request in requests} == {"salt"}
    (request,) = prepare(model, conversation=saying("Hi"))
    assert request.prompt.tokens == [BOS, *b"user: Hi\nassistant:"]


@pytest.mark.parametrize(
    ("fields", "max_tokens"),
    [
        ({}, CONTEXT - 1),
        ({"default_max_tokens": 16}, 16),
        ({"default_max_tokens": 16, "max_tokens": 20}, 20),
    ],
)
def test_the_length_is_the_clients_or_the_apis_or_all_that_fits(model, fields, max_tokens):
    (request,) = prepare(model, prompts=[[5]], **fields)
    assert request.max_tokens == max_tokens


def test_the_models_defaults_fill_in_only_what_is_left_out(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.5, "top_k": 7}')
    sampling = SamplingOptions(temperature=0)
    (request,) = prepare(served_model(tmp_path), prompts=[[5]], sampling=sampling)
    params = request.sampling
    assert (params.temperature, params.top_k, params.top_p) == (0, 7, 1)


def test_a_grammar_ends_at_eos_even_if_that_is_ignored(model):
    fields = {"prompts": ["a"], "stop": StopOptions(token_ids=[5], ignore_eos=True)}
    (free,) = prepare(model, **fields)
    (guided,) = prepare(model, structures=[StructuredOutput("format", "regex", "a+")], **fields)
    assert (free.stop_tokens, free.grammar) == ({5}, "")
    assert guided.stop_tokens == {5, EOS} and "a+" in guided.grammar


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompts": [[]]}, "input"),
        ({"prompts": [[9999]]}, "input"),
        ({"conversation": saying("a" * CONTEXT)}, "input"),
        ({"conversation": saying("\ud800")}, "input"),
        ({"prompts": ["a"], "max_tokens": CONTEXT}, "limit"),
        ({"prompts": ["a"], "structures": [StructuredOutput("text", "json_schema", "[")]}, "text"),
    ],
)
def test_an_error_names_the_clients_own_field(model, fields, param):
    with pytest.raises(ApiError) as refusal:
        prepare(model, field_names=FieldNames(prompt="input", max_tokens="limit"), **fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)
