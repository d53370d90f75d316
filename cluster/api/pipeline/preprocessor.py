"""From the bytes of a body to requests, off the event loop and within a bounded queue."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace
from starlette.requests import Request as HttpRequest

from cluster.api.grammars.builders import check_compiles
from cluster.api.grammars.compile_scope import compile_scope
from cluster.api.openai.bodies import ChatBody, CompletionBody, GenerationBody
from cluster.api.openai.scoring import ScoreBody, score_requests
from cluster.api.pipeline.answer_size import within_answer_limit
from cluster.api.pipeline.prompts import prompts_of
from cluster.api.pipeline.served_model import ServedModel
from cluster.api.pipeline.token_filters import token_filters_of
from cluster.api.pipeline.validation import (
    build_request,
    check_echo,
    shared_context,
    under_grammar,
)
from cluster.api.protocol.body import Body
from cluster.api.protocol.bounded_json import json_object
from cluster.api.protocol.errors import ApiError
from cluster.config.settings import Config
from cluster.ingress.gateway import Gateway
from workers.protocol.messages import WorkerInfo
from workers.protocol.requests import Request, ScoreRequest

MAX_BODY_BYTES = 16 << 20
LARGE_BODY_BYTES = 256 << 10
MAX_HELD_BYTES = 512 << 20  # of all bodies that are being read or prepared
MAX_SILENCE_S = 60  # within a body, or an upload that stalls would keep its share for good
THREADS = 4

Schema = type[CompletionBody] | type[ChatBody]
B = TypeVar("B", bound=Body)
T = TypeVar("T")
Parse = Callable[[dict[str, Any]], B]
Build = Callable[[B, list[WorkerInfo]], T]


class Preprocessor:
    def __init__(self, config: Config, model: ServedModel, gateway: Gateway) -> None:
        self._heeds_priority = config.scheduling_policy == "priority"
        self._model = model
        self._tokenizer = model.tokenizer
        self._gateway = gateway
        self._threads = ThreadPoolExecutor(THREADS, "intake")
        # These can take many seconds, which a plain call must not wait out.
        self._for_large_bodies = ThreadPoolExecutor(THREADS, "large")
        self._for_grammars = ThreadPoolExecutor(THREADS, "grammars")
        self._preparing = self._held_bytes = 0

    async def take_generation(
        self, call: HttpRequest, schema: Schema
    ) -> tuple[GenerationBody, list[Request]]:
        def parse(data: dict[str, Any]) -> CompletionBody | ChatBody:
            return schema.parse(self._model.with_defaults(data))

        body, built = await self.take(call, parse, self._generation_requests)
        requests, grammar = built
        if grammar:
            with compile_scope(call.receive) as scope:
                trial = partial(scope.run, check_compiles, *grammar)
                await self._prepare(self._for_grammars, trial)
        self._admit(len(requests))
        return body, requests

    async def take_scoring(self, call: HttpRequest) -> tuple[ScoreBody, list[ScoreRequest]]:
        build = partial(score_requests, self._tokenizer)
        body, requests = await self.take(call, ScoreBody.parse, build)
        self._admit(len(requests))
        return body, requests

    async def take(self, call: HttpRequest, parse: Parse[B], build: Build[B, T]) -> tuple[B, T]:
        def prepare(decoders: list[WorkerInfo]) -> tuple[B, T]:
            body = parse(_fields(raw))
            self._model.check_name(body.model)
            if not decoders:
                raise ApiError(None, "no decode worker is ready", status=503)
            return body, build(body, decoders)

        self._require_room(self._preparing + 1)  # before the body, which may be large
        raw = bytearray()
        try:
            await self._read(call, raw)
            self._require_room(self._preparing + 1)
            threads = self._for_large_bodies if len(raw) > LARGE_BODY_BYTES else self._threads
            return await self._prepare(threads, partial(prepare, self._gateway.workers("decode")))
        finally:
            self._held_bytes -= len(raw)

    async def _read(self, call: HttpRequest, raw: bytearray) -> None:
        _check_size(int(call.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(MAX_SILENCE_S) as silence:
                async for part in call.stream():
                    silence.reschedule(asyncio.get_running_loop().time() + MAX_SILENCE_S)
                    self._hold(raw, part)
        except TimeoutError:
            raise ApiError(None, f"the body stalled for {MAX_SILENCE_S} s", status=408) from None

    def _hold(self, raw: bytearray, part: bytes) -> None:
        raw += part
        self._held_bytes += len(part)
        _check_size(len(raw))
        if len(raw) > LARGE_BODY_BYTES and self._held_bytes > MAX_HELD_BYTES:
            raise ApiError(None, "too many large bodies are waiting", status=429)

    async def _prepare(self, threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        self._preparing += 1
        try:
            return await asyncio.wrap_future(threads.submit(work))
        finally:
            self._preparing -= 1

    def _admit(self, requests: int) -> None:
        if not self._gateway.queue_is_empty:  # or a long list of prompts could never get in
            self._require_room(requests)

    def _require_room(self, requests: int) -> None:
        if not self._gateway.has_room_for(requests):
            raise ApiError(None, "too many requests are waiting", status=429)

    def _generation_requests(
        self, body: CompletionBody | ChatBody, decoders: list[WorkerInfo]
    ) -> tuple[list[Request], tuple[str, str] | None]:
        """With any grammar, which is yet to be tried, and the field that asks for it."""
        prompts = prompts_of(body, self._model, shared_context(decoders))
        check_echo(body, prompts)
        most = self._model.default_max_tokens
        requests = [build_request(prompt, body, decoders, most) for prompt in prompts]
        requests = within_answer_limit(requests, body)
        limits = decoders[0].limits
        if any(bans := token_filters_of(body, self._tokenizer, limits)):
            requests = [
                replace(request, sampling=replace(request.sampling, **bans._asdict()))
                for request in requests
            ]
        if not self._heeds_priority:  # or any client could keep the others waiting for ever
            requests = [replace(request, priority=0) for request in requests]
        if asked := self._model.grammar_for(body, prompts[0]):
            call = requests[0].id
            requests = [under_grammar(request, *asked, limits, call) for request in requests]
        return requests, asked


def _check_size(body_bytes: int) -> None:
    if body_bytes > MAX_BODY_BYTES:
        raise ApiError(None, f"the body is over {MAX_BODY_BYTES >> 20} MiB", status=413)


def _fields(raw: bytearray) -> dict[str, Any]:
    try:
        return json_object(raw.decode(json.detect_encoding(raw)))
    except ValueError as error:
        raise ApiError(None, f"the body cannot be read: {error}") from error
