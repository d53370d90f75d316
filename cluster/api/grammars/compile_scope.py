"""Ties the trial of a grammar to the HTTP call that needs it."""

import asyncio
import contextvars
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from cluster.api.grammars.compile_check import Abandoned, abandoned


@contextmanager
def compile_scope(receive: Receive) -> Iterator[contextvars.Context]:
    """A trial that is run in this context ends if the client leaves. The body must be read."""
    has_left, context = threading.Event(), contextvars.Context()
    context.run(abandoned.set, has_left)

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        has_left.set()

    watcher = asyncio.create_task(watch())
    try:
        yield context
    except Abandoned:
        raise ClientDisconnect from None
    finally:
        watcher.cancel()
        has_left.set()
