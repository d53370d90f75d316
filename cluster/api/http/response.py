"""Sends a generation over HTTP, streamed or whole."""

import asyncio
from collections.abc import Iterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cluster.api.http.client import reply_headers
from cluster.api.pipeline.generation import Generation
from cluster.api.protocol.errors import ApiError, ClientGone
from cluster.api.protocol.events import ChoiceDelta
from cluster.api.protocol.writer import ResponseWriter

_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache"}
_JSON_HEADERS = {"content-type": "application/json"}
MAX_SIZE_ON_LOOP = 1024  # a millisecond or so of encoding; more goes to a thread
PART_BYTES = 1 << 20  # of a large answer, which is sent with no Content-Length


class GenerationResponse(Response):
    """Runs a generation while it is being sent, in the JSON of the writer's API."""

    def __init__(self, generation: Generation, writer: ResponseWriter) -> None:
        self._generation, self._writer = generation, writer
        self._has_started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self._generation
        try:
            async with generation.running(self._writer.id):
                if generation.request.output.stream:
                    await self._stream(send)
                else:
                    await self._whole(send)
        except (ApiError, ClientGone) as error:
            if not self._has_started:
                raise
            if isinstance(error, ApiError):
                await send({"type": "http.response.body", "body": self._writer.stream_error(error)})

    async def _whole(self, send: Send) -> None:
        generation, writer = self._generation, self._writer
        choices = await generation.whole_choices()
        pieces = writer.whole(choices, generation.usage(), generation.timelines())
        if sum(map(writer.size_of, choices)) <= MAX_SIZE_ON_LOOP:
            answer = b"".join(pieces)
            await self._start(send, _JSON_HEADERS | {"content-length": str(len(answer))})
            await send({"type": "http.response.body", "body": answer})
            return
        await self._start(send, _JSON_HEADERS)
        while not generation.client_has_gone and (part := await asyncio.to_thread(_part, pieces)):
            await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body"})

    async def _stream(self, send: Send) -> None:
        generation, writer = self._generation, self._writer
        # The status waits for the first token, so that a failure before then is an HTTP error.
        delta: ChoiceDelta | None = await generation.next_delta()
        await self._start(send, _STREAM_HEADERS)
        while delta:
            usage = generation.usage() if writer.streams_usage else None
            if writer.size_of(delta) > MAX_SIZE_ON_LOOP:
                events = await asyncio.to_thread(writer.stream_delta, delta, usage)
            else:
                events = writer.stream_delta(delta, usage)
            await send({"type": "http.response.body", "body": events, "more_body": True})
            delta = await generation.next_delta()
        ending = writer.stream_end(generation.usage(), generation.timelines())
        await send({"type": "http.response.body", "body": ending})

    async def _start(self, send: Send, own_headers: dict[str, str]) -> None:
        self._has_started = True
        named = own_headers | reply_headers(self._generation.client, self._writer.id)
        headers = [(name.encode(), value.encode()) for name, value in named.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})


def _part(pieces: Iterator[bytes]) -> bytes:
    """Join the next pieces into about `PART_BYTES`. The result is empty after the last."""
    part = bytearray()
    for piece in pieces:
        part += piece
        if len(part) >= PART_BYTES:
            break
    return bytes(part)
