"""The events of a streamed completion or chat, in the forms that servers give them."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

MAX_LINE_BYTES = 16 << 20  # a first event may repeat the whole prompt


class _Delta(Struct):
    """The new part of a chat message."""

    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Entry(Struct):
    """One token's logprob in a chat."""

    logprob: float


class _Logprobs(Struct):
    """Logprobs, in the form of either a completion or a chat."""

    token_logprobs: list[float] | None = None
    content: list[_Entry] | None = None


class EventChoice(Struct):
    """What one event adds to one choice."""

    text: str | None = None
    delta: _Delta | None = None
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None

    @property
    def new_text(self) -> str:
        return (self.delta.content if self.delta else self.text) or ""

    @property
    def new_logprobs(self) -> list[float]:
        if self.logprobs is None:
            return []
        return self.logprobs.token_logprobs or [e.logprob for e in self.logprobs.content or []]

    @property
    def shows_tokens(self) -> bool:
        reasoning = self.delta and (self.delta.reasoning or self.delta.reasoning_content)
        return bool(self.new_text or self.token_ids or reasoning)

    @property
    def names_role(self) -> bool:
        return bool(self.delta and self.delta.role)


class _PromptDetails(Struct):
    """The part of the usage that tells of cache hits."""

    cached_tokens: int | None = None


class ReportedUsage(Struct):
    """The server's own token counts."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None

    @property
    def cached_tokens(self) -> int:
        details = self.prompt_tokens_details
        return (details.cached_tokens or 0) if details else 0


class Event(Struct):
    """One server-sent event, with only the fields that the benchmark reads."""

    choices: list[EventChoice] | None = None
    usage: ReportedUsage | None = None
    error: Any = None


class MalformedStream(Exception):
    """The response is not a stream of events that can be read."""


_decode = msgspec.json.Decoder(Event).decode


class EventReader:
    """Parses events from the bytes of a response, however the network has cut them."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> Iterator[Event]:
        *lines, self._rest = (self._rest + data).split(b"\n")
        if len(self._rest) > MAX_LINE_BYTES:
            raise MalformedStream(f"a line is over {MAX_LINE_BYTES >> 20} MiB")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) not in (b"", b"[DONE]"):
                try:
                    yield _decode(payload)
                except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                    raise MalformedStream(f"{error}, in {payload[:100]!r}") from error
