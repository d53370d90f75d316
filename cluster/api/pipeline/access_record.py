"""One request's line of the access log, whatever its API.

`AccessLog` opens a record with `recording`. The pipeline finds it in the task's context and adds
the generation's figures, so no API's adapter has anything to do.
"""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from urllib.parse import quote

from cluster.api.protocol.errors import ApiError
from cluster.telemetry.timeline import Timeline

logger = logging.getLogger("cluster.access")

MAX_FIELD_CHARACTERS = 128
CLIENT_GONE = 499  # the status of a request whose client left before it had one


@dataclass
class AccessRecord:
    """What the log says of a request. It has no place for a body, a query or an error's text."""

    method: str
    path: str
    request_id: str | None = None
    address: str | None = None  # the client's
    arrived_s: float = field(default_factory=time.monotonic)
    status: int = CLIENT_GONE
    error_status: int | None = None  # of a failure, which can come after a stream's 200
    is_delivered: bool = False  # the whole answer went out while the client was there
    timelines: list[Timeline] = field(default_factory=list)

    @property
    def answer_id(self) -> str | None:
        return self.timelines[0].id if self.timelines else None

    def log(self, level: int | None = None) -> None:
        """Write the line. By default it is a warning if the server failed."""
        if level is None:
            has_failed = (self.error_status or self.status) >= 500
            level = logging.WARNING if has_failed else logging.INFO
        if logger.isEnabledFor(level):
            fields = " ".join(f"{name}={value}" for name, value in self._fields())
            method, path = _escape(self.method), _escape(self.path)
            logger.log(level, "%s %s %d %s", method, path, self.status, fields)

    def _fields(self) -> Iterator[tuple[str, object]]:
        request_id = self.request_id or self.answer_id
        yield "id", _escape(request_id or "-")
        if self.answer_id not in (None, request_id):
            yield "answer", self.answer_id
        if address := self.address:  # a proxy on loopback may pass on any text for it
            is_numeric = re.fullmatch("[0-9a-f:.]{2,45}", address)
            yield "client", address if is_numeric else _escape(address)
        if outcome := self._outcome():
            yield "outcome", outcome
        if self.error_status not in (None, self.status):
            yield "error", self.error_status
        if self.timelines:
            yield from _generation_fields(self.timelines)
        yield "total_s", f"{time.monotonic() - self.arrived_s:.3f}"

    def _outcome(self) -> str | None:
        if self.error_status:
            return "error"
        outcomes = {timeline.outcome for timeline in self.timelines}
        if "abort" in outcomes or not self.is_delivered:
            return "abort"
        if "length" in outcomes:
            return "length"
        return "stop" if outcomes else None


_open_record = ContextVar[AccessRecord | None]("access_record", default=None)


@contextmanager
def recording(record: AccessRecord) -> Iterator[None]:
    """Add to `record` any generation that runs in the block. The caller then logs it."""
    token = _open_record.set(record)
    try:
        yield
    finally:
        _open_record.reset(token)


def record_generation(timelines: list[Timeline], error: BaseException | None) -> None:
    """Add a generation that has ended to the open record."""
    if record := _open_record.get():
        record.timelines += timelines
        if any(timeline.outcome == "error" for timeline in timelines):
            record.error_status = error.status if isinstance(error, ApiError) else 500


def _generation_fields(timelines: list[Timeline]) -> Iterator[tuple[str, object]]:
    yield "prompt_tokens", sum(timeline.prompt_tokens for timeline in timelines)
    yield "cached_tokens", sum(timeline.cached_tokens for timeline in timelines)
    yield "completion_tokens", sum(timeline.completion_tokens for timeline in timelines)
    if recoveries := sum(timeline.recoveries for timeline in timelines):
        yield "recoveries", recoveries
    yield "queue_s", f"{max(timeline.seconds_in('queue') for timeline in timelines):.3f}"
    waits_s = [wait_s for wait_s in map(_time_to_first_token, timelines) if wait_s is not None]
    if waits_s:
        yield "ttft_s", f"{min(waits_s):.3f}"


def _time_to_first_token(timeline: Timeline) -> float | None:
    waited_s = 0.0
    for span in timeline.spans:
        if span.stage == "decode":
            return waited_s
        waited_s += span.seconds
    return None


def _escape(text: str) -> str:
    """Make a client's text one word of bounded length, by percent-encoding.

    Ray carries the log, and cuts or hides a line that has one of its markers anywhere in it. Each
    of those has a colon or two underscores in a row.
    """
    return quote(text[:MAX_FIELD_CHARACTERS], errors="replace").replace("__", "_%5F")
