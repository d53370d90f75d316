"""Runs the requests of one HTTP call, and writes their answer, streamed or whole."""

from collections.abc import AsyncIterator

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cluster.api.choice import Choice, Delta
from cluster.api.errors import ApiError
from cluster.api.feed import Feed
from cluster.api.formats import Format, Json, usage
from cluster.api.schemas import GenerationBody
from cluster.api.tokenizer import Tokenizer
from cluster.gateway import Gateway
from workers.request import Request

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class GenerationResponse(Response):
    def __init__(
        self,
        requests: list[Request],
        body: GenerationBody,
        format: Format,
        tokenizer: Tokenizer,
        gateway: Gateway,
    ) -> None:
        self._feed = Feed(requests, gateway)
        self._body = body
        self._format = format
        self._choices = {
            (request.id, choice): Choice(number * body.n + choice, request.prompt, body, tokenizer)
            for number, request in enumerate(requests)
            for choice in range(body.n)
        }
        self._prompt_tokens = sum(len(request.prompt) for request in requests)
        self._cached_tokens: dict[str, int] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._feed.opened(receive):
            if self._body.stream:
                await self._stream(send)
            else:
                await (await self._whole())(scope, receive, send)

    async def _deltas(self) -> AsyncIterator[Delta]:
        unfinished = len(self._choices)
        while unfinished:
            event = await self._feed.get()
            choice = self._choices[event.request, event.choice]
            if choice.finish:
                continue
            self._cached_tokens.setdefault(event.request, event.cached_tokens)
            delta = choice.push(event.samples, event.finish)
            if delta.finish:
                unfinished -= 1
                if not event.finish:
                    self._feed.stop_choice(event.request, event.choice)
            yield delta

    async def _whole(self) -> Response:
        joined: dict[int, Delta] = {}
        async for delta in self._deltas():
            if joined.setdefault(delta.index, delta) is not delta:
                joined[delta.index].extend(delta)
        answer = self._format.render([joined[index] for index in sorted(joined)], self._usage())
        return Response(msgspec.json.encode(answer), media_type="application/json")

    async def _stream(self, send: Send) -> None:
        options = self._body.stream_options
        deltas = self._deltas()
        # The status waits for the first token, so that a failure before then is an HTTP error.
        delta: Delta | None = await anext(deltas)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while delta:
                so_far = self._usage() if options.continuous_usage_stats else None
                event = b"".join(self._event([c], so_far) for c in self._format.chunks(delta))
                await send({"type": "http.response.body", "body": event, "more_body": True})
                delta = await anext(deltas, None)
            ending = self._event([], self._usage()) if options.include_usage else b""
        except ApiError as error:
            ending = b"data: %b\n\n" % error.to_json()
        except ClientDisconnect:
            return
        await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})

    def _event(self, deltas: list[Delta], used: Json | None) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(self._format.render(deltas, used))

    def _usage(self) -> Json:
        completion_tokens = sum(choice.tokens for choice in self._choices.values())
        return usage(self._prompt_tokens, completion_tokens, sum(self._cached_tokens.values()))
