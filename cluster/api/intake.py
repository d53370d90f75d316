"""From the bytes of a body to requests, off the event loop and within a bounded queue."""

import asyncio
import json
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from starlette.requests import Request as HttpRequest

from cluster.api.errors import ApiError
from cluster.api.schemas import Body, ChatBody, CompletionBody, GenerationBody
from cluster.api.scoring import ScoreBody, score_requests
from cluster.api.tokenizer import Tokenizer
from cluster.api.validation import build_request
from cluster.gateway import Gateway
from workers.protocol import WorkerInfo
from workers.request import Request, ScoreRequest

MAX_BODY_BYTES = 16 << 20
MAX_CHOICES_PER_CALL = 4096
THREADS = 4

Schema = type[CompletionBody] | type[ChatBody]
B = TypeVar("B", bound=Body)
R = TypeVar("R", bound=Request)


class Intake:
    def __init__(self, model: str, tokenizer: Tokenizer, gateway: Gateway) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._gateway = gateway
        self._threads = ThreadPoolExecutor(THREADS, "intake")
        self._preparing = 0

    async def take_generation(
        self, call: HttpRequest, schema: Schema
    ) -> tuple[GenerationBody, list[Request]]:
        parse: Callable[[dict[str, Any]], CompletionBody | ChatBody] = schema.parse
        return await self._take(call, parse, self._generation_requests)

    async def take_scoring(self, call: HttpRequest) -> tuple[ScoreBody, list[ScoreRequest]]:
        return await self._take(call, ScoreBody.parse, partial(score_requests, self._tokenizer))

    async def _take(
        self,
        call: HttpRequest,
        parse: Callable[[dict[str, Any]], B],
        build: Callable[[B, list[WorkerInfo]], list[R]],
    ) -> tuple[B, list[R]]:
        def prepare(decoders: list[WorkerInfo]) -> tuple[B, list[R]]:
            body = parse(_json_object(raw))
            self.check_model(body.model)
            if not decoders:
                raise ApiError(None, "no decode worker is ready", status=503)
            return body, build(body, decoders)

        self._require_room(self._preparing + 1)  # before the body, which may be large
        raw = bytearray()
        async for part in call.stream():
            raw += part
            if len(raw) > MAX_BODY_BYTES:
                raise ApiError(None, f"the body is over {MAX_BODY_BYTES >> 20} MiB", status=413)
        self._require_room(self._preparing + 1)
        self._preparing += 1
        try:
            job = self._threads.submit(prepare, self._gateway.workers("decode"))
            body, requests = await asyncio.wrap_future(job)
        finally:
            self._preparing -= 1
        if not self._gateway.queue_is_empty:  # or a long list of prompts could never get in
            self._require_room(len(requests))
        return body, requests

    def check_model(self, name: str | None) -> None:
        if name not in (None, self._model):
            raise ApiError("model", f"this server has only {self._model!r}", status=404)

    def _require_room(self, requests: int) -> None:
        if not self._gateway.has_room_for(requests):
            raise ApiError(None, "too many requests are waiting", status=429)

    def _generation_requests(
        self, body: CompletionBody | ChatBody, decoders: list[WorkerInfo]
    ) -> list[Request]:
        prompts = self._prompts(body, decoders[0].limits.context_tokens)
        return [build_request(secrets.token_hex(12), p, body, decoders) for p in prompts]

    def _prompts(self, body: CompletionBody | ChatBody, context: int) -> list[list[int]]:
        encode, special = self._tokenizer.encode, body.add_special_tokens
        if isinstance(body, ChatBody):
            return [encode(self._tokenizer.render_chat(body), special, "messages", context)]
        if len(body.prompt) * body.n > MAX_CHOICES_PER_CALL:
            raise ApiError("n", f"one call may have {MAX_CHOICES_PER_CALL} choices in all")
        return [
            encode(p, special, "prompt", context) if isinstance(p, str) else p for p in body.prompt
        ]


def _json_object(raw: bytearray) -> dict[str, Any]:
    try:
        data = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise ApiError(None, f"the body is not JSON: {error}") from error
    if not isinstance(data, dict):
        raise ApiError(None, "the body must be a JSON object")
    return data
