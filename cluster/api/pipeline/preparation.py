"""Templating, tokenizing and validation: all the work on a request before a worker sees it."""

from typing import NamedTuple

from msgspec.structs import replace

from cluster.api.pipeline.answer_size import check_echo, within_answer_limit
from cluster.api.pipeline.constraints import OutputConstraints, constraints_of
from cluster.api.pipeline.prompts import prompts_of
from cluster.api.pipeline.served_model import ServedModel
from cluster.api.pipeline.token_filters import token_filters_of
from cluster.api.pipeline.validation import shared_context, with_grammar, worker_request
from cluster.api.protocol.requests import GenerationRequest
from workers.protocol.messages import WorkerInfo
from workers.protocol.requests import Request


class PreparedGeneration(NamedTuple):
    """A valid request, whose grammar has yet to be compiled."""

    request: GenerationRequest
    worker_requests: list[Request]  # one for each prompt
    constraints: OutputConstraints


def prepare_generation(
    request: GenerationRequest, model: ServedModel, decoders: list[WorkerInfo]
) -> PreparedGeneration:
    """Tokenize and validate a request, on a thread, since the work grows with its size."""
    limits = decoders[0].limits
    prompts = prompts_of(request, model.tokenizer, shared_context(decoders))
    check_echo(request, prompts)
    built = [worker_request(prompt, request, decoders, model.defaults) for prompt in prompts]
    built = within_answer_limit(built, request)
    if filters := token_filters_of(request, model.tokenizer, limits):
        built = [replace(one, sampling=replace(one.sampling, **filters._asdict())) for one in built]
    constraints = constraints_of(request, prompts[0], model)
    if grammar := constraints.grammar:
        built = [with_grammar(one, grammar, limits, grammar_id=built[0].id) for one in built]
    return PreparedGeneration(request, built, constraints)
