"""Scoring: the logprobs of a few labels after a query and each of many items."""

import secrets
from bisect import bisect_left
from typing import NamedTuple

from cluster.api.pipeline.output_queue import OutputQueue
from cluster.api.pipeline.timer import RequestTimer
from cluster.api.pipeline.validation import CACHE_IS_SMALLER, check_tokens, shared_context
from cluster.api.protocol.errors import ApiError, context_exceeded
from cluster.api.protocol.events import Usage
from cluster.api.protocol.requests import Client, ScoringRequest, TextOrTokenIds
from cluster.api.tokenization.tokenizer import TextTooLong, Tokenizer
from cluster.ingress.gateway import Gateway
from cluster.telemetry.timeline import Timeline
from kvtransfer.blocks import Footprint
from kvtransfer.prompt import Prompt
from workers.protocol.messages import WorkerInfo
from workers.protocol.requests import Sample, ScoreRequest

MAX_ITEMS_FIRST = 1024  # with `item_first`, each item is a request to a worker
MAX_SCORES = 1 << 20
MAX_TOKENS = 1 << 21  # to compute, for one call


class Scores(NamedTuple):
    """The result of a `ScoringRequest`."""

    samples: list[Sample]  # one for each item, whose alternatives are the labels
    usage: Usage
    timelines: list[Timeline]


def prepare_scoring(
    request: ScoringRequest, tokenizer: Tokenizer, decoders: list[WorkerInfo]
) -> list[ScoreRequest]:
    """Tokenize and validate a request, on a thread, since the work grows with its size."""
    context, vocab_size = shared_context(decoders), decoders[0].limits.vocab_size
    labels, item_first = request.label_token_ids, request.item_first

    def tokens_of(part: TextOrTokenIds, field: str, is_first: bool) -> list[int]:
        try:
            if isinstance(part, str):
                part = tokenizer.encode(part, is_first, field, context)
        except TextTooLong as error:
            raise context_exceeded(field, context, error.least_tokens, at_least=True) from error
        check_tokens(field, part, vocab_size)
        return part

    check_tokens("label_token_ids", labels, vocab_size)
    most = MAX_ITEMS_FIRST if item_first else MAX_SCORES // len(labels)
    if len(request.items) > most:
        cause = "item_first" if item_first else "this many labels"
        raise ApiError("items", f"with {cause}, one call may have {most} items")
    query = tokens_of(request.query, "query", not item_first) if request.query else []
    if not query:
        raise ApiError("query", "the query is empty")
    items, total = [], len(query)
    for index, given in enumerate(request.items):
        item = tokens_of(given, "items", item_first) if given else []
        if not item:
            raise ApiError("items", f"item {index} is empty")
        if (length := len(query) + len(item)) > context:
            raise context_exceeded("query" if len(query) >= context else "items", context, length)
        items.append(item)
        total += length if item_first else len(item)
        if total > MAX_TOKENS:
            raise ApiError("items", f"one call may have {MAX_TOKENS} tokens in all")

    def build(prefix: list[int], suffixes: list[list[int]]) -> ScoreRequest:
        prompt = Prompt(prefix, request.cache_salt)
        built = ScoreRequest(secrets.token_hex(12), prompt, 1, items=suffixes, labels=labels)
        if not any(worker.capacity.fits(built.footprint) for worker in decoders):
            raise _cache_exceeded(built.footprint, decoders)
        return built

    if item_first:  # items in front share no prefix, so each is a query of its own
        return [build(item, [query]) for item in items]
    return [build(query, items)]


async def run_scoring(
    response_id: str, requests: list[ScoreRequest], gateway: Gateway, client: Client
) -> Scores:
    timer = RequestTimer(client, gateway)
    prompt_tokens = {one.id: len(one.prompt) + one.item_tokens for one in requests}
    with timer.timing(response_id, prompt_tokens) as watches:
        outputs = await OutputQueue(requests, gateway, watches, client).gather()
        timer.stop_all("stop")
    samples = [sample for output in outputs.values() for sample in output.samples]
    cached_tokens = sum(output.cached_tokens for output in outputs.values())
    return Scores(samples, Usage(sum(prompt_tokens.values()), 0, cached_tokens), timer.timelines())


def _cache_exceeded(needed: Footprint, workers: list[WorkerInfo]) -> ApiError:
    def too_large(tokens: int) -> bool:
        shorter = Footprint(tokens, tentative=min(tokens, needed.tentative))
        return not any(worker.capacity.fits(shorter) for worker in workers)

    most = bisect_left(range(1, needed.tokens), True, key=too_large)
    return context_exceeded("items", most, needed.tokens, cause=CACHE_IS_SMALLER)
