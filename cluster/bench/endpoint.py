"""Finding out, before any load, whether there is a server at a URL and what it serves."""

import asyncio
import contextlib
import os
from collections.abc import Collection
from urllib.parse import urlsplit

import aiohttp
import msgspec

from cluster.bench.server_text import printable
from cluster.config import API_KEY_VARIABLE
from workers.errors import StartupError

MAX_BODY_BYTES = 1 << 20
LIST_TIMEOUT_S = 30


class _Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


def base_url(url: str) -> str:
    """Ending in /v1, which the given one may or may not."""
    # No message repeats the URL, since it may hold a password.
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("write it as http://HOST:PORT")
        parts.hostname.encode("idna")
    except ValueError as error:
        raise StartupError(f"bad URL: {printable(str(error))}") from error
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise StartupError("bad URL: it takes no user, query or fragment; a key goes in --api-key")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}/v1"


async def list_models(session: aiohttp.ClientSession, url: str) -> dict[str, int | None]:
    """Each with its context in tokens, if the server tells. Empty if the server has no list."""
    try:
        async with (
            asyncio.timeout(LIST_TIMEOUT_S),
            session.get(f"{url}/models", allow_redirects=False) as response,
        ):
            body = await read_start(response)
    except TimeoutError as error:
        raise StartupError(f"{url} does not answer") from error
    except (aiohttp.ClientError, OSError) as error:
        raise StartupError(f"cannot reach {url}: {describe_failure(error)}") from error
    if response.status in (401, 403):
        raise key_error(sent="Authorization" in session.headers)
    if 300 <= response.status < 400:
        target = printable(response.headers.get("Location", ""))
        raise StartupError(f"{url}/models redirects to {target}: give the server's own URL")
    if response.status >= 500:
        raise StartupError(f"{url} is not ready: it answers with status {response.status}")
    with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return {m.id: m.max_model_len for m in msgspec.json.decode(body, type=_Models).data}
    return {}


def only_model(models: Collection[str]) -> str:
    if not models:
        raise StartupError("the server lists no model: check the URL, or name one with --model")
    if len(models) > 1:
        raise StartupError(f"choose a --model; the server has {printable(', '.join(models))}")
    return next(iter(models))


def key_error(sent: bool) -> StartupError:
    problem = "refused the API key" if sent else "wants an API key"
    return StartupError(f"the server {problem}: set --api-key or {API_KEY_VARIABLE}")


def describe_failure(error: Exception) -> str:
    """Without aiohttp's wrapping, which speaks of SSL even where there is none."""
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
    if isinstance(cause, ConnectionError) and cause.errno:
        return os.strerror(cause.errno)
    return printable(str(cause))


async def read_start(response: aiohttp.ClientResponse) -> bytes:
    """The body, within a bound: the URL may be that of something else altogether."""
    body = b""
    while part := await response.content.read(MAX_BODY_BYTES - len(body)):
        body += part
    return body
