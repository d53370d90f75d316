"""`/v1/score`: the probabilities of a few labels after a query and each of many items."""

import asyncio
import math
import secrets
import time
from bisect import bisect_left

import msgspec
from pydantic import Field
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cluster.api.openai.bodies import MAX_PROMPTS, MAX_TOKEN_IDS, Salt, TextOrTokens
from cluster.api.openai.writer import usage
from cluster.api.pipeline.output_queue import OutputQueue
from cluster.api.pipeline.timer import RequestTimer
from cluster.api.pipeline.validation import CACHE_IS_SMALLER, check_tokens, shared_context
from cluster.api.protocol.body import Body
from cluster.api.protocol.errors import ApiError, context_exceeded
from cluster.api.tokenization.tokenizer import TextTooLong, Tokenizer
from cluster.ingress.gateway import Gateway
from kvtransfer.blocks import Footprint
from kvtransfer.prompt import Prompt
from workers.protocol.messages import WorkerInfo
from workers.protocol.requests import Output, Sample, ScoreRequest

MAX_ITEMS = 16_384
MAX_SCORES = 1 << 20
MAX_TOKENS = 1 << 21  # to compute, for one call


class ScoreBody(Body):
    query: TextOrTokens
    items: list[TextOrTokens] = Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True)
    label_token_ids: list[int] = Field(min_length=1, max_length=MAX_TOKEN_IDS, fail_fast=True)
    apply_softmax: bool = False
    item_first: bool = False
    return_timings: bool = False
    cache_salt: Salt = ""


def score_requests(
    tokenizer: Tokenizer, body: ScoreBody, workers: list[WorkerInfo]
) -> list[ScoreRequest]:
    context = shared_context(workers)
    vocab_size = workers[0].limits.vocab_size

    def tokens_of(part: str | list[int], field: str, is_first: bool) -> list[int]:
        try:
            if isinstance(part, str):
                part = tokenizer.encode(part, is_first, field, context)
        except TextTooLong as error:
            raise context_exceeded(field, context, error.least_tokens, at_least=True) from error
        check_tokens(field, part, vocab_size)
        return part

    check_tokens("label_token_ids", body.label_token_ids, vocab_size)
    most = MAX_PROMPTS if body.item_first else MAX_SCORES // len(body.label_token_ids)
    if len(body.items) > most:
        cause = "item_first" if body.item_first else "this many labels"
        raise ApiError("items", f"with {cause}, one call may have {most} items")
    if not (query := body.query and tokens_of(body.query, "query", not body.item_first)):
        raise ApiError("query", "the query is empty")
    items, total = [], len(query)
    for index, given in enumerate(body.items):
        if not (item := given and tokens_of(given, "items", body.item_first)):
            raise ApiError("items", f"item {index} is empty")
        if (length := len(query) + len(item)) > context:
            raise context_exceeded("query" if len(query) >= context else "items", context, length)
        items.append(item)
        total += length if body.item_first else len(item)
        if total > MAX_TOKENS:
            raise ApiError("items", f"one call may have {MAX_TOKENS} tokens in all")

    def request(shared: list[int], own: list[list[int]]) -> ScoreRequest:
        labels, prompt = body.label_token_ids, Prompt(shared, body.cache_salt)
        made = ScoreRequest(secrets.token_hex(12), prompt, 1, items=own, labels=labels)
        if not any(worker.capacity.fits(made.footprint) for worker in workers):
            raise _cache_exceeded(made.footprint, workers)
        return made

    # Items in front share nothing, so each is a query of its own.
    return (
        [request(item, [query]) for item in items] if body.item_first else [request(query, items)]
    )


def _cache_exceeded(needed: Footprint, workers: list[WorkerInfo]) -> ApiError:
    def too_large(tokens: int) -> bool:
        shorter = Footprint(tokens, tentative=min(tokens, needed.tentative))
        return not any(worker.capacity.fits(shorter) for worker in workers)

    most = bisect_left(range(1, needed.tokens), True, key=too_large)
    return context_exceeded("items", most, needed.tokens, cause=CACHE_IS_SMALLER)


class ScoreResponse(Response):
    def __init__(
        self,
        requests: list[ScoreRequest],
        body: ScoreBody,
        model: str,
        gateway: Gateway,
        timer: RequestTimer,
    ) -> None:
        self._id = f"score-{secrets.token_hex(16)}"
        self._gateway, self._timer = gateway, timer
        self._requests, self._body, self._model = requests, body, model

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        keeper, sizes = (
            self._timer,
            {r.id: len(r.prompt) + r.item_tokens for r in self._requests},
        )
        with keeper.timing(self._id, sizes) as watches:
            outputs = await OutputQueue(self._requests, self._gateway, watches).gather(receive)
            keeper.stop_all("stop")
        answer = await asyncio.to_thread(self._render, list(outputs.values()), sum(sizes.values()))
        await Response(answer, headers=keeper.reply_headers, media_type="application/json")(
            scope, receive, send
        )

    def _render(self, outputs: list[Output], tokens: int) -> bytes:
        return msgspec.json.encode(
            {
                "id": self._id,
                "object": "scoring",
                "created": int(time.time()),
                "model": self._model,
                "scores": [self._scores(sample) for own in outputs for sample in own.samples],
                "usage": usage(tokens, 0, sum(output.cached_tokens for output in outputs)),
                **(self._timer.to_json() if self._body.return_timings else {}),
            }
        )

    def _scores(self, sample: Sample) -> list[float]:
        logprobs = [logprob for _, logprob in sample.alternatives]
        if not self._body.apply_softmax:
            return list(map(math.exp, logprobs))
        best = max(logprobs)
        weights = [math.exp(logprob - best) for logprob in logprobs]
        total = sum(weights)
        return [weight / total for weight in weights]
