"""Sends one request of a batch, and tells a final answer from a failure that may pass."""

import asyncio
import json

import aiohttp

from cluster.cli.common.endpoint import list_models
from cluster.cli.common.fetching import describe_failure, key_error
from cluster.cli.common.server_text import error_message, printable
from cluster.cli.run_batch.input_file import BatchRequest
from cluster.cli.run_batch.rows import Answer
from workers.config.errors import StartupError

# Not 500, by which Baton says that workers keep dying of this very request.
_RETRIED_STATUSES = 408, 429, 502, 503, 504


class TryAgain(Exception):
    """A failure that says nothing of the request, and so must not become its row."""

    def __init__(self, reason: str, is_busy: bool = False, after_s: float = 0) -> None:
        super().__init__(reason)
        self.is_busy, self.after_s = is_busy, after_s


class BatchClient:
    """A session with one server, whose `url` ends in /v1."""

    def __init__(self, session: aiohttp.ClientSession, url: str, timeout_s: float) -> None:
        self._session, self.url, self._timeout_s = session, url, timeout_s

    async def models(self) -> list[str]:
        """Raises `StartupError` if the server is out of reach, or refuses the key."""
        return list(await list_models(self._session, self.url))

    async def send(self, request: BatchRequest, request_id: str) -> Answer:
        """Raises `TryAgain`, or `StartupError` if no request could succeed."""
        url = self.url + request.route.removeprefix("/v1")
        headers = {"Content-Type": "application/json", "X-Request-Id": request_id}
        data = aiohttp.BytesPayload(request.body)
        try:
            async with (
                asyncio.timeout(self._timeout_s),
                self._session.post(url, data=data, headers=headers, allow_redirects=False) as reply,
            ):
                content = await reply.read()
        except TimeoutError:
            raise TryAgain(f"no answer came within --timeout-s {self._timeout_s:g}") from None
        except (aiohttp.ClientError, OSError) as error:
            raise TryAgain(describe_failure(error)) from error
        if reply.status in (401, 403):
            raise key_error(sent="Authorization" in self._session.headers)
        if 300 <= reply.status < 400:
            target = printable(reply.headers.get("Location", ""))
            raise StartupError(f"{url} redirects to {target}: give the server's own URL")
        return _answer(reply, content, reply.headers.get("X-Request-Id", request_id))


def _answer(reply: aiohttp.ClientResponse, content: bytes, request_id: str) -> Answer:
    status = reply.status
    if status in _RETRIED_STATUSES:
        after = reply.headers.get("Retry-After", "")
        after_s = float(after) if after.isdecimal() else 0
        raise TryAgain(f"status {status}: {error_message(content)}", status == 429, after_s)
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        # A proxy speaks for a server that is away, unless the body is past its own limit.
        if status != 413:
            raise TryAgain(f"status {status}, and no JSON: {error_message(content)}") from None
        body = None
    return Answer(status, request_id, body, None if status == 200 else error_message(content))
