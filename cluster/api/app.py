"""The ASGI application."""

import json
import time
from functools import partial

from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import SecretStr
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp

from cluster.api import page
from cluster.api.http.auth import RequireKey
from cluster.api.http.openapi import Operation, document
from cluster.api.http.origins import SameOrigin
from cluster.api.http.response import GenerationResponse
from cluster.api.monitoring.metrics import MetricsCollector
from cluster.api.monitoring.status import status_json
from cluster.api.openai.bodies import ChatBody, CompletionBody
from cluster.api.openai.scoring import ScoreBody, ScoreResponse
from cluster.api.openai.tokenizing import (
    DetokenizeBody,
    TokenizeChat,
    TokenizeText,
    detokenize,
    parse_tokenize,
    tokenize,
)
from cluster.api.openai.writer import ChatWriter, CompletionWriter, OpenAIWriter
from cluster.api.pipeline.preprocessor import Preprocessor, Schema
from cluster.api.pipeline.served_model import ServedModel
from cluster.api.pipeline.timer import REQUEST_ID, RequestTimer, label_of
from cluster.api.pipeline.validation import shared_context
from cluster.api.protocol.errors import ApiError
from cluster.config.settings import Config
from cluster.ingress.gateway import Gateway

RETRY_AFTER_S = 1


def create_app(
    config: Config, model: ServedModel, gateway: Gateway, key: SecretStr | None = None
) -> ASGIApp:
    api = _Api(config, model, gateway)
    public = [
        Operation("/health", api.health, "Whether requests are taken"),
        Operation("/metrics", api.metrics, "Metrics for Prometheus", answer_type="text/plain"),
    ]
    operations = [
        Operation("/v1/completions", api.completions, "Continue prompts", CompletionBody),
        Operation("/v1/chat/completions", api.chat, "Answer a conversation", ChatBody),
        Operation("/v1/score", api.score, "Score labels after a query and each item", ScoreBody),
        Operation("/tokenize", api.tokenize, "Text to tokens", TokenizeText, TokenizeChat),
        Operation("/detokenize", api.detokenize, "Tokens to text", DetokenizeBody),
        Operation("/v1/models", api.models, "The model under each of its names"),
        Operation("/v1/models/{name:path}", api.model, "The model under one name"),
        Operation("/status", api.status, "Workers, ingresses and recent requests"),
    ]
    openapi = json.dumps(document([*operations, *public], operations if key else [], model.names))

    async def describe(_: Request) -> Response:
        return Response(openapi, media_type="application/json")

    guarded = [*operations, Route("/openapi.json", describe)]
    app = Starlette(
        routes=[
            *public,
            *page.ROUTES,
            *(
                [Mount("", routes=guarded, middleware=[Middleware(RequireKey, key)])]
                if key
                else guarded
            ),
        ],
        exception_handlers=dict.fromkeys(
            [ApiError, HTTPException, ClientDisconnect, Exception], _on_error
        ),
    )
    return SameOrigin(app, config)  # outermost, so that errors have CORS headers too


class _Api:
    def __init__(self, config: Config, model: ServedModel, gateway: Gateway) -> None:
        self._model = model
        self._tokenizer = model.tokenizer
        self._gateway = gateway
        self._intake = Preprocessor(config, model, gateway)
        self._created = int(time.time())

    async def completions(self, call: Request) -> Response:
        return await self._generate(call, CompletionBody, CompletionWriter)

    async def chat(self, call: Request) -> Response:
        return await self._generate(call, ChatBody, ChatWriter)

    async def score(self, call: Request) -> Response:
        timer = RequestTimer(call.headers, self._gateway)
        body, requests = await self._intake.take_scoring(call)
        return ScoreResponse(requests, body, self._model.name, self._gateway, timer)

    async def tokenize(self, call: Request) -> Response:
        _, answer = await self._intake.take(
            call, parse_tokenize, partial(tokenize, self._tokenizer)
        )
        return Response(answer, media_type="application/json")

    async def detokenize(self, call: Request) -> Response:
        build = partial(detokenize, self._tokenizer)
        _, answer = await self._intake.take(call, DetokenizeBody.parse, build)
        return Response(answer, media_type="application/json")

    async def models(self, _: Request) -> Response:
        return JSONResponse(
            {"object": "list", "data": list(map(self._model_card, self._model.names))}
        )

    async def model(self, call: Request) -> Response:
        self._model.check_name(name := call.path_params["name"])
        return JSONResponse(self._model_card(name))

    async def health(self, _: Request) -> Response:
        if not self._gateway.healthy:
            raise ApiError(
                None, "stopping" if self._gateway.is_leaving else "waiting for workers", status=503
            )
        return JSONResponse({"status": "ok"})

    async def metrics(self, _: Request) -> Response:
        metrics = MetricsCollector(self._model.name, await self._gateway.survey())
        return Response(generate_latest(metrics), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def status(self, _: Request) -> Response:
        answer = status_json(self._model.name, await self._gateway.survey())
        return Response(answer, media_type="application/json")

    async def _generate(self, call: Request, schema: Schema, kind: type[OpenAIWriter]) -> Response:
        timer = RequestTimer(call.headers, self._gateway)
        body, requests = await self._intake.take_generation(call, schema)
        format = kind(body, self._model.name, self._tokenizer)
        return GenerationResponse(requests, body, format, self._model, self._gateway, timer)

    def _model_card(self, name: str) -> dict[str, object]:
        decoders = self._gateway.workers("decode")
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "baton",
            "max_model_len": shared_context(decoders) if decoders else None,
        }


async def _on_error(call: Request, error: Exception) -> Response:
    headers = {REQUEST_ID: label} if (label := label_of(call.headers)) else {}
    if isinstance(error, HTTPException):
        headers |= error.headers or {}
        error = ApiError(None, error.detail, error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = ApiError(None, "the client has gone", status=499)
    elif not isinstance(error, ApiError):  # Starlette raises it again, for the log
        error = ApiError(None, "the server has a fault, which is in its log", status=500)
    if error.status in (429, 503):
        headers["Retry-After"] = str(RETRY_AFTER_S)
    elif error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    elif error.status == 408:
        headers["Connection"] = "close"
    return Response(error.to_json(), error.status, headers, media_type="application/json")
