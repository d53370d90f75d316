"""Streaming text: show only what can no longer change, and no part of a stop string."""

from collections.abc import Callable

REPLACEMENT = "\ufffd"
PROMPT_CONTEXT_TOKENS = 4


class Detokenizer:
    """Decodes a short window, since a token's text depends on its neighbours."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: list[int]) -> None:
        self._decode = decode
        self._restart(prompt[-PROMPT_CONTEXT_TOKENS:])
        if decode(self._window).endswith(REPLACEMENT):
            self._restart([])  # half a character would swallow the first bytes of the output

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        settled = text.rstrip(REPLACEMENT)  # it may be the start of a longer character
        new = settled[self._shown :]
        self._shown += len(new)
        if new and settled == text:
            self._restart(self._window[self._context :])
        return new

    def flush(self) -> str:
        return self._decode(self._window)[self._shown :]

    def _restart(self, context: list[int]) -> None:
        self._window = context
        self._context = len(context)
        self._shown = len(self._decode(context))


class StopScanner:
    def __init__(self, stops: list[str], include_stop: bool) -> None:
        self.stopped = False
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""

    def push(self, text: str) -> str:
        """The text that is now safe to show."""
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        if matches := [(at, len(stop)) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            start, length = min(matches)
            return text[: start + length * self._include_stop]
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                self._held = text[start:]
                return text[:start]
        return text

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
