"""Ends the compile check of a grammar when the client that needs it leaves."""

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from cluster.api.grammars.compile_check import Abandoned, abandoned
from cluster.api.protocol.errors import ClientGone


@contextmanager
def compile_scope(disconnected: Callable[[], Awaitable[object]]) -> Iterator[contextvars.Context]:
    """Yield a context in which a compile check ends as soon as `disconnected` returns."""
    has_left, context = threading.Event(), contextvars.Context()
    context.run(abandoned.set, has_left)

    async def watch() -> None:
        await disconnected()
        has_left.set()

    watcher = asyncio.create_task(watch())
    try:
        yield context
    except Abandoned:
        raise ClientGone from None
    finally:
        watcher.cancel()
        has_left.set()
