"""The tokens of one HTTP call, between the dispatcher and a client that may be slow to read."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from cluster.api.errors import ApiError
from cluster.dispatcher import Failure
from cluster.gateway import Gateway
from workers.request import Output, Request

UNREAD_OUTPUTS = 1024
UNREAD_OUTPUTS_PER_CHOICE = 16
RENEW_PAUSE_EVERY = 64  # outputs read, so that a slow reader is not taken for a dead one


class Feed:
    """Generation pauses while too much is unread, and resumes when all of it has been taken."""

    def __init__(self, requests: Sequence[Request], gateway: Gateway) -> None:
        self._requests = requests
        self._gateway = gateway
        self._events: asyncio.Queue[Output | Failure | ClientDisconnect] = asyncio.Queue()
        # A step can bring one output for each choice at once, which is no fault of the client's.
        self._limit = UNREAD_OUTPUTS + UNREAD_OUTPUTS_PER_CHOICE * sum(
            request.n for request in requests
        )
        self._paused = False

    @contextmanager
    def opened(self, receive: Receive) -> Iterator[None]:
        """The requests run until this ends. If the client goes, `get` raises."""
        watcher = asyncio.create_task(self._watch_for_disconnect(receive))
        try:
            self._submit()
            yield
        finally:
            watcher.cancel()
            with self._gateway.dispatching() as dispatcher:
                for request in self._requests:
                    dispatcher.abort(request.id)

    def _submit(self) -> None:
        with self._gateway.dispatching() as dispatcher:
            for request in self._requests:
                if request.max_tokens:
                    dispatcher.submit(request, self._put)
                else:
                    for choice in range(request.n):
                        self._events.put_nowait(Output(request.id, choice, [], "length", 0))

    async def get(self) -> Output:
        if self._paused and self._events.qsize() % RENEW_PAUSE_EVERY == 0:
            self._set_paused(not self._events.empty())
        event = await self._events.get()
        if isinstance(event, ClientDisconnect):
            raise event
        if isinstance(event, Failure):
            raise ApiError(None, event.reason, event.status)
        return event

    def stop_choice(self, request_id: str, choice: int) -> None:
        with self._gateway.dispatching() as dispatcher:
            dispatcher.abort(request_id, choice)

    async def _watch_for_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._events.put_nowait(ClientDisconnect())

    def _put(self, event: Output | Failure) -> None:
        self._events.put_nowait(event)
        if not self._paused and self._events.qsize() > self._limit:
            self._set_paused(True)

    def _set_paused(self, paused: bool) -> None:
        self._paused = paused
        with self._gateway.dispatching() as dispatcher:
            for request in self._requests:
                (dispatcher.pause if paused else dispatcher.resume)(request.id)
