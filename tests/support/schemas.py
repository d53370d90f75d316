"""The API's grammars and checks without a model: llguidance reads bytes in its place."""

import asyncio
import json

from llguidance import LLMatcher, LLTokenizer

from cluster.api.grammars.builders import argument_grammars, as_text, grammar_for
from cluster.api.grammars.json_schema.checks import SchemaCheck, first_violation
from cluster.api.openai.bodies import GenerationBody

BYTES = LLTokenizer("byte")


def matcher_of(text, vocabulary=BYTES):
    matcher = LLMatcher(vocabulary, text, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def answer_matcher(schema=None, **fields):
    request = GenerationBody.parse(fields or {"guided_json": schema}).to_request()
    (structure,) = request.structures
    return matcher_of(as_text(structure.field, grammar_for(structure, request.json_options)))


def arguments_matcher(schema):
    return matcher_of(as_text("tools", argument_grammars({"f": schema})["f"]))


def accepts(matcher, tokens):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(tokens)) and matcher.is_accepting()


def allows(matcher, value):
    return accepts(matcher, json.dumps(value, ensure_ascii=False).encode())


def random_text(matcher, rng, most=300):
    """A random sentence of the grammar, or None if it grew too long."""
    matcher, text = matcher.deep_copy(), bytearray()
    while len(text) < most:
        if matcher.is_accepting() and (matcher.is_stopped() or rng.random() < 0.5):
            return text.decode()
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:255]) if bias]
        if not allowed:
            return text.decode()
        closing = [byte for byte in allowed if byte in b'"]},']
        text.append(rng.choice(closing if closing and rng.random() < 0.5 else allowed))
        assert matcher.consume_token(text[-1])
    return None


def fault_in(schema, text):
    return asyncio.run(first_violation([SchemaCheck("the answer", schema, text)]))
