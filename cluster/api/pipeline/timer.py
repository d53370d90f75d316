"""The timelines of one HTTP call, one for each prompt."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from starlette.requests import ClientDisconnect

from cluster.ingress.gateway import Gateway
from cluster.telemetry.stopwatch import Stopwatch
from cluster.telemetry.timeline import Outcome, Timeline

REQUEST_ID = "x-request-id"
MAX_LABEL_CHARACTERS = 128


def label_of(headers: Mapping[str, str]) -> str | None:
    """The client's own name for its call, made safe to repeat."""
    given = headers.get(REQUEST_ID, "")[:MAX_LABEL_CHARACTERS]
    return re.sub("[^ -~]", "?", given).strip() or None


class RequestTimer:
    """Made as the call arrives, so that reading and tokenizing it count as time in the queue."""

    def __init__(self, headers: Mapping[str, str], gateway: Gateway) -> None:
        self.watches: dict[str, Stopwatch] = {}  # by request
        self.reply_headers: dict[str, str] = {}
        self._headers = headers
        self._gateway = gateway
        self._began_s, self._began_at = time.monotonic(), time.time()

    @contextmanager
    def timing(self, id: str, prompt_tokens: dict[str, int]) -> Iterator[list[Stopwatch]]:
        label = label_of(self._headers)
        self.reply_headers[REQUEST_ID] = label or id
        for request, tokens in prompt_tokens.items():
            timeline = Timeline(id, label, self._began_at, tokens)
            self.watches[request] = Stopwatch(timeline, self._gateway.tally, self._began_s)
        try:
            yield list(self.watches.values())
        except Exception as error:
            self.stop_all("abort" if isinstance(error, ClientDisconnect) else "error")
            raise
        finally:
            self.stop_all("abort")

    def stop(self, request: str, outcome: Outcome) -> None:
        watch = self.watches[request]
        if not watch.timeline.outcome:
            watch.stop(outcome, time.monotonic())
            if tracer := self._gateway.tracer:
                tracer.export(watch.timeline, self._headers)

    def stop_all(self, outcome: Outcome) -> None:
        for request in self.watches:
            self.stop(request, outcome)

    def to_json(self) -> dict[str, Any]:
        return {"timings": [watch.timeline.to_json() for watch in self.watches.values()]}
