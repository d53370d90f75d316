"""Timed, streamed calls to an OpenAI-compatible server."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgspec

from cluster.cli.bench.events import EventReader, MalformedStream
from cluster.cli.bench.outcome import BenchRequest, BenchResult, StreamAccumulator
from cluster.cli.common.endpoint import list_models, only_model
from cluster.cli.common.fetching import base_url, describe_failure, open_session, read_start
from cluster.cli.common.server_text import error_message


class LoadClient:
    """Sends streamed requests for one model to one server, and times their tokens."""

    def __init__(self, session: aiohttp.ClientSession, url: str, model: str) -> None:
        self._session = session
        self.url = url
        self.model = model
        self._open: dict[int, BenchResult] = {}

    @property
    def open_chunks(self) -> int:
        """The number of events with tokens that the open requests have had."""
        return sum(len(outcome.chunks_s) for outcome in self._open.values())

    async def models(self) -> dict[str, int | None]:
        return await list_models(self._session, self.url)

    async def stream(self, request: BenchRequest, due_s: float | None = None) -> BenchResult:
        """Send a request, which by default is due now. A failure is an outcome, not retried."""
        outcome = BenchResult(request, time.perf_counter() if due_s is None else due_s)
        body = self._body(request)
        may_stop = not body.get("ignore_eos") or body.get("stop") or body.get("stop_token_ids")
        accumulator = StreamAccumulator(
            outcome, exact_tokens=None if may_stop else body.get("max_tokens")
        )
        self._open[id(outcome)] = outcome
        try:
            await self._read(body, accumulator)
        except TimeoutError:
            accumulator.fail("timeout", f"nothing came for {self._session.timeout.sock_read:g} s")
        except MalformedStream as error:
            accumulator.fail("malformed", str(error))
        except aiohttp.ClientPayloadError:
            accumulator.fail("ended early", "the connection closed in mid-stream")
        except (aiohttp.ClientError, OSError) as error:
            accumulator.fail("connection", describe_failure(error))
        finally:
            del self._open[id(outcome)]
        return accumulator.close(time.perf_counter())

    def _body(self, request: BenchRequest) -> dict[str, Any]:
        is_chat = bool(request.prompt) and isinstance(request.prompt[0], dict)
        body = {
            "model": self.model,
            "messages" if is_chat else "prompt": request.prompt,
            "max_tokens": request.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **request.fields,
        }
        return {name: value for name, value in body.items() if value is not None}

    async def _read(self, body: dict[str, Any], accumulator: StreamAccumulator) -> None:
        url = f"{self.url}/{'chat/completions' if 'messages' in body else 'completions'}"
        data = aiohttp.BytesPayload(msgspec.json.encode(body), content_type="application/json")
        # The session's limit on reading does not cover connecting, or sending a long prompt.
        async with asyncio.timeout(self._session.timeout.sock_read):
            response = await self._session.post(url, data=data, allow_redirects=False)
        async with response:
            if response.status != 200:
                message = error_message(await read_start(response))
                accumulator.fail(f"status {response.status}", message or response.reason or "")
                return
            reader = EventReader()
            async for received in response.content.iter_any():
                now_s = time.perf_counter()
                for event in reader.feed(received):
                    accumulator.add(event, now_s)


@contextlib.asynccontextmanager
async def connect(
    url: str, model: str | None = None, api_key: str | None = None, timeout_s: float = 600
) -> AsyncIterator[LoadClient]:
    """Open a client. With no `model`, use the server's only one, or raise `StartupError`."""
    url = base_url(url)
    async with open_session(api_key, timeout_s) as session:
        yield LoadClient(session, url, model or only_model(await list_models(session, url)))
