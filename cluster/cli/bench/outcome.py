"""A request, what came of it, and how the events of its stream add up to that."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import msgspec

from cluster.cli.bench.events import Event, EventChoice
from cluster.cli.common.server_text import error_message, printable

Messages = list[dict[str, str]]
BenchPrompt = list[int] | str | Messages


@dataclass(frozen=True)
class BenchRequest:
    """One request for the benchmark to send."""

    prompt: BenchPrompt
    output_tokens: int
    fields: Mapping[str, Any] = field(default_factory=dict)  # None leaves a default one out


@dataclass
class BenchResult:
    """What came of one request. A failed one keeps what came before the failure.

    Times are from `time.perf_counter`.
    """

    call: BenchRequest
    due_s: float
    chunks_s: list[float] = field(default_factory=list)  # when each event with tokens came
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    output_tokens: int = 0
    cached_tokens: int = 0
    error: str | None = None  # a kind, a colon, and the particulars
    prompt_tokens: int = 0
    ended_s: float = 0.0

    @property
    def ttft_s(self) -> float:
        return self.chunks_s[0] - self.due_s

    @property
    def tbt_s(self) -> float:
        """The mean time between tokens. Events would not do: drafts put several in one."""
        return (self.chunks_s[-1] - self.chunks_s[0]) / max(1, self.output_tokens - 1)

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.chunks_s)]


class StreamAccumulator:
    """Fills an outcome as its stream is read. With `exact_tokens`, any other length is an error."""

    def __init__(self, outcome: BenchResult, exact_tokens: int | None) -> None:
        self._outcome = outcome
        self._exact_tokens = exact_tokens
        self._texts: list[str] = []
        self._counted_tokens: int | None = None
        self._finish: str | None = None
        self._empty_openings = 0
        self._bare_finish_s: float | None = None

    def add(self, event: Event, now_s: float) -> None:
        if event.error:
            self.fail("error event", error_message(msgspec.json.encode(event.error)))
        for choice in event.choices or ():
            self._add_choice(choice, now_s)
        if usage := event.usage:
            self._counted_tokens = usage.completion_tokens
            self._outcome.prompt_tokens = usage.prompt_tokens or 0
            self._outcome.cached_tokens = usage.cached_tokens

    def fail(self, kind: str, particulars: str) -> None:
        """Record an error, unless there is one already: the first cause is the one to keep."""
        self._outcome.error = self._outcome.error or f"{kind}: {printable(particulars)}"

    def close(self, now_s: float) -> BenchResult:
        outcome, counted, exact = self._outcome, self._counted_tokens, self._exact_tokens
        # Some servers end with an event that has no token. Others' last token may have no text.
        if self._bare_finish_s is not None and (counted or 0) > len(outcome.chunks_s):
            outcome.chunks_s.append(self._bare_finish_s)
        # Events beyond the count of tokens had none, and an empty opening is the likeliest.
        if counted and (extra := len(outcome.chunks_s) - counted) > 0:
            del outcome.chunks_s[: min(extra, self._empty_openings)]
        outcome.text, outcome.ended_s = "".join(self._texts), now_s
        outcome.output_tokens = counted or len(outcome.token_ids or outcome.chunks_s)
        if not self._finish:
            self.fail("ended early", f"no finish reason came in {len(outcome.chunks_s)} events")
        elif not outcome.chunks_s:
            self.fail("wrong length", "no token came")
        elif exact and (counted != exact if counted else self._finish != "length"):
            self.fail("wrong length", f"{outcome.output_tokens} tokens of {exact} came")
        return outcome

    def _add_choice(self, choice: EventChoice, now_s: float) -> None:
        self._texts.append(choice.new_text)
        self._outcome.token_ids += choice.token_ids or ()
        self._outcome.logprobs += choice.new_logprobs
        self._finish = choice.finish_reason or self._finish
        # An empty event in mid-stream is a token too: a piece of a character has no text yet.
        if choice.shows_tokens or not (choice.names_role or choice.finish_reason):
            is_opening = self._empty_openings == len(self._outcome.chunks_s)
            if is_opening and not choice.shows_tokens:
                self._empty_openings += 1
            self._outcome.chunks_s.append(now_s)
        elif choice.finish_reason:
            self._bare_finish_s = now_s
