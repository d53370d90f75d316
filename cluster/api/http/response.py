"""Runs the requests of one HTTP call, and writes their answer, streamed or whole."""

import asyncio
from collections.abc import Iterator

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cluster.api.grammars.json_schema.checks import SchemaCheck, first_violation, warm_up
from cluster.api.openai.bodies import GenerationBody
from cluster.api.openai.writer import Json, OpenAIWriter, usage
from cluster.api.pipeline.echo import echo_of, echo_request
from cluster.api.pipeline.output_processor import ChoiceDelta, OutputProcessor
from cluster.api.pipeline.output_queue import OutputQueue
from cluster.api.pipeline.served_model import ServedModel
from cluster.api.pipeline.timer import RequestTimer
from cluster.api.protocol.errors import ApiError
from cluster.ingress.gateway import Gateway
from workers.protocol.requests import Request

_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache"}
_JSON_HEADERS = {"content-type": "application/json"}
MAX_SIZE_ON_LOOP = 1024  # a millisecond or so of encoding; more goes to a thread
PART_BYTES = 1 << 20


class GenerationResponse(Response):
    def __init__(
        self,
        requests: list[Request],
        body: GenerationBody,
        format: OpenAIWriter,
        model: ServedModel,
        gateway: Gateway,
        timer: RequestTimer,
    ) -> None:
        self._timer = timer
        self._requests, self._body = requests, body
        self._tokenizer, self._gateway = model.tokenizer, gateway
        self._format = format
        contract = model.contract_for(body, requests[0].prompt.tokens)
        if contract.has_schemas:
            warm_up()
        self._choices = {
            (request.id, choice): OutputProcessor(
                number * body.n + choice, request.prompt.tokens, body, model, contract
            )
            for number, request in enumerate(requests)
            for choice in range(body.n)
        }
        self._unfinished = len(self._choices)
        self._prompt_tokens = sum(len(request.prompt) for request in requests)
        self._cached_tokens: dict[str, int] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sizes = {request.id: len(request.prompt) for request in self._requests}
        with self._timer.timing(self._format.id, sizes) as watches:
            if self._body.tells_of_prompt:
                await self._echo(receive)
            self._feed = OutputQueue(self._requests, self._gateway, watches)
            with self._feed.opened(receive):
                if self._body.stream:
                    await self._stream(send)
                else:
                    await self._whole(send)

    async def _echo(self, receive: Receive) -> None:
        body = self._body
        asked = {r.id: echo for r in self._requests if (echo := echo_request(r, body))}
        watches = [self._timer.watches[id] for id in asked]
        outputs = await OutputQueue(list(asked.values()), self._gateway, watches).gather(receive)

        def begin_choices() -> None:
            for number, request in enumerate(self._requests):
                samples = []
                if own := asked.get(request.id):
                    samples = outputs[own.id].samples
                    self._cached_tokens[request.id] = outputs[own.id].cached_tokens
                echo = echo_of(number, request.prompt.tokens, samples, body, self._tokenizer)
                for choice in range(body.n):
                    self._choices[request.id, choice].begin_with(echo)

        await asyncio.to_thread(begin_choices)

    async def _next_delta(self) -> ChoiceDelta:
        while True:
            output = await self._feed.get()
            choice = self._choices[output.request, output.choice]
            if not choice.finish:
                break
        self._cached_tokens.setdefault(output.request, output.cached_tokens)
        delta = choice.push(output.samples, output.finish)
        if delta.finish:
            self._unfinished -= 1
            if not output.finish:
                self._feed.stop_choice(output.request, output.choice)
            if checks := choice.checks():
                await self._validate(checks)
            self._stop_watch(output.request)
        return delta

    async def _validate(self, checks: list[SchemaCheck]) -> None:
        """Before the last delta is sent, so that no finish reason vouches for a broken answer."""
        if self._feed.client_has_gone:
            raise ClientDisconnect
        if fault := await first_violation(checks):
            raise ApiError(None, fault)

    def _stop_watch(self, request: str) -> None:
        choices = [self._choices[request, choice] for choice in range(self._body.n)]
        if all(choice.finish for choice in choices):
            timeline = self._timer.watches[request].timeline
            timeline.completion_tokens = sum(choice.tokens for choice in choices)  # up to a stop
            was_cut = any(choice.finish == "length" for choice in choices)
            self._timer.stop(request, "length" if was_cut else "stop")

    async def _whole(self, send: Send) -> None:
        joined: dict[int, ChoiceDelta] = {}
        while self._unfinished:
            delta = await self._next_delta()
            if joined.setdefault(delta.index, delta) is not delta:
                joined[delta.index].extend(delta)
        deltas = [joined[index] for index in sorted(joined)]
        pieces = self._format.pieces(deltas, {"usage": self._usage()} | self._timings())
        if sum(map(self._size_of, deltas)) <= MAX_SIZE_ON_LOOP:
            answer = b"".join(pieces)
            await self._start(send, _JSON_HEADERS | {"content-length": str(len(answer))})
            await send({"type": "http.response.body", "body": answer})
            return
        await self._start(send, _JSON_HEADERS)
        while not self._feed.client_has_gone and (part := await asyncio.to_thread(_part, pieces)):
            await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body"})

    async def _start(self, send: Send, own_headers: dict[str, str]) -> None:
        named = own_headers | self._timer.reply_headers
        headers = [(name.encode(), value.encode()) for name, value in named.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})

    def _size_of(self, delta: ChoiceDelta) -> int:
        """About how many objects its JSON has. Text and token ids are far quicker to encode."""
        body, prompt_tokens = self._body, len(delta.prompt or ())
        size = 1 + len(delta.samples) * (1 + (body.alternatives or 0)) + len(delta.text) // 1024
        if delta.echo:
            size += prompt_tokens * (1 + (body.prompt_alternatives or 0))
        return size + (prompt_tokens // 16 if body.return_token_ids else 0)

    async def _stream(self, send: Send) -> None:
        options, events = self._body.stream_options, self._format.events
        always_counts = options.continuous_usage_stats
        # The status waits for the first token, so that a failure before then is an HTTP error.
        delta: ChoiceDelta | None = await self._next_delta()
        await self._start(send, _STREAM_HEADERS)
        try:
            while delta:
                used = self._usage() if always_counts else None
                body = (
                    await asyncio.to_thread(events, delta, used)
                    if self._size_of(delta) > MAX_SIZE_ON_LOOP
                    else events(delta, used)
                )
                await send({"type": "http.response.body", "body": body, "more_body": True})
                delta = await self._next_delta() if self._unfinished else None
            closing = self._timings() | ({"usage": self._usage()} if options.include_usage else {})
            ending = self._format.closing_event(closing) if closing else b""
        except ApiError as error:
            self._timer.stop_all("error")
            ending = b"data: %b\n\n" % error.to_json()
        except ClientDisconnect:
            return
        await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})

    def _timings(self) -> Json:
        return self._timer.to_json() if self._body.return_timings else {}

    def _usage(self) -> Json:
        completion_tokens = sum(choice.tokens for choice in self._choices.values())
        return usage(self._prompt_tokens, completion_tokens, sum(self._cached_tokens.values()))


def _part(pieces: Iterator[bytes]) -> bytes:
    part = bytearray()
    for piece in pieces:
        part += piece
        if len(part) >= PART_BYTES:
            break
    return bytes(part)
