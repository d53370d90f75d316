"""The ASGI application."""

import asyncio
import json
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from cluster.api.errors import ApiError
from cluster.api.formats import ChatFormat, CompletionFormat, Format
from cluster.api.response import GenerationResponse
from cluster.api.schemas import ChatBody, CompletionBody, GenerationBody
from cluster.api.tokenizer import Tokenizer
from cluster.api.validation import build_request
from cluster.gateway import Gateway
from cluster.routing.router import WorkerView
from workers.protocol import WorkerStatus

MAX_BODY_BYTES = 16 << 20
MAX_CHOICES_PER_CALL = 4096
RETRY_AFTER_S = 1

Body = TypeVar("Body", bound=GenerationBody)


def create_app(model: str, tokenizer: Tokenizer, gateway: Gateway) -> Starlette:
    api = _Api(model, tokenizer, gateway)
    return Starlette(
        routes=[
            Route("/v1/completions", api.completions, methods=["POST"]),
            Route("/v1/chat/completions", api.chat, methods=["POST"]),
            Route("/v1/models", api.models),
            Route("/health", api.health),
            Route("/status", api.status),
        ],
        exception_handlers=dict.fromkeys([ApiError, HTTPException, ClientDisconnect], _on_error),
    )


class _Api:
    def __init__(self, model: str, tokenizer: Tokenizer, gateway: Gateway) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._gateway = gateway
        self._tokenizing = 0
        self._created = int(time.time())

    async def completions(self, request: Request) -> Response:
        body = await self._read(request, CompletionBody)
        if len(body.prompt) * body.n > MAX_CHOICES_PER_CALL:
            raise ApiError("n", f"one call may have {MAX_CHOICES_PER_CALL} choices in all")

        def encode() -> list[list[int]]:
            special = body.add_special_tokens
            return [
                self._tokenizer.encode(p, special, "prompt") if isinstance(p, str) else p
                for p in body.prompt
            ]

        return await self._generate(body, encode, CompletionFormat)

    async def chat(self, request: Request) -> Response:
        body = await self._read(request, ChatBody)
        return await self._generate(body, lambda: [self._tokenizer.encode_chat(body)], ChatFormat)

    async def models(self, _: Request) -> Response:
        contexts = (worker.limits.context_tokens for worker in self._gateway.workers("decode"))
        card = {
            "id": self._model,
            "object": "model",
            "created": self._created,
            "owned_by": "baton",
            "max_model_len": min(contexts, default=None),
        }
        return JSONResponse({"object": "list", "data": [card]})

    async def health(self, _: Request) -> Response:
        if not self._gateway.healthy:
            raise ApiError(None, "waiting for workers", status=503)
        return JSONResponse({"status": "ok"})

    async def status(self, _: Request) -> Response:
        workers = [_describe(*worker) for worker in await self._gateway.statuses()]
        return JSONResponse({"model": self._model, "workers": workers})

    async def _read(self, request: Request, schema: type[Body]) -> Body:
        raw = bytearray()
        async for part in request.stream():
            raw += part
            if len(raw) > MAX_BODY_BYTES:
                raise ApiError(None, f"the body is over {MAX_BODY_BYTES >> 20} MiB", status=413)
        try:
            data = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise ApiError(None, f"the body is not JSON: {error}") from error
        body = schema.parse(data)
        if body.model not in (None, self._model):
            raise ApiError("model", f"this server has only {self._model!r}", status=404)
        return body

    async def _generate(
        self, body: GenerationBody, encode: Callable[[], list[list[int]]], kind: type[Format]
    ) -> Response:
        if self._tokenizing >= self._gateway.queue_room:
            raise ApiError(None, "too many requests are waiting", status=429)
        self._tokenizing += 1
        try:
            prompts = await asyncio.to_thread(encode)
        finally:
            self._tokenizing -= 1
        format = kind(body, self._model, self._tokenizer)
        decoders = self._gateway.workers("decode")
        requests = [
            build_request(f"{format.id}-{number}", prompt, body, decoders)
            for number, prompt in enumerate(prompts)
        ]
        return GenerationResponse(requests, body, format, self._tokenizer, self._gateway)


def _describe(view: WorkerView, status: WorkerStatus) -> dict[str, object]:
    info = view.info
    return {
        "id": info.address.name,
        "role": info.role,
        "state": "draining" if view.reported.draining else "ready",
        "node": info.node,
        "pid": info.pid,
        "ranks": [info.pid],
        "device": info.device,
        "dtype": info.dtype,
        "kernels": info.kernels,
        "transport": info.transport,
        **msgspec.to_builtins(status),
    }


async def _on_error(_: Request, error: Exception) -> Response:
    headers: Mapping[str, str] | None = None
    if isinstance(error, HTTPException):
        headers = error.headers
        error = ApiError(None, error.detail, error.status_code)
    elif not isinstance(error, ApiError):
        error = ApiError(None, "the client has gone", status=499)
    if error.status in (429, 503):
        headers = {"Retry-After": str(RETRY_AFTER_S)}
    return Response(error.to_json(), error.status, headers, media_type="application/json")
