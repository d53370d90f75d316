"""Guides on llguidance. Compiling, and catching up with a resumed output, have their own thread."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer

from workers.protocol import ModelLimits

GRAMMARS_REMEMBERED = 32


class Grammars:
    def __init__(self, folder: Path, limits: ModelLimits, on_ready: Callable[[], None]) -> None:
        self._folder, self._limits, self._on_ready = folder, limits, on_ready
        self._thread = ThreadPoolExecutor(1, "grammars")
        self._compiled = lru_cache(GRAMMARS_REMEMBERED)(self._compile)

    def new_guide(self, grammar: str, tokens: list[int], start: int) -> "MatcherGuide":
        matcher = self._thread.submit(self._after, grammar, tokens[start:])
        matcher.add_done_callback(lambda _: self._on_ready())
        return MatcherGuide(matcher, tokens, self._limits.eos_tokens)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        """It takes a second and tens of megabytes, which most servers need never spend."""
        written = (self._folder / "tokenizer.json").read_text("utf-8")
        return LLTokenizer(written, self._limits.vocab_size, sorted(self._limits.eos_tokens))

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._vocabulary, grammar, log_level=0)

    def _after(self, grammar: str, output: list[int]) -> LLMatcher:
        matcher = self._compiled(grammar).deep_copy()
        matcher.consume_tokens(output)
        return matcher


class MatcherGuide:
    def __init__(self, matcher: Future[LLMatcher], tokens: list[int], ends: frozenset[int]) -> None:
        self._matcher, self._tokens, self._ends = matcher, tokens, ends
        self._consumed = len(tokens)

    @property
    def is_ready(self) -> bool:
        return self._matcher.done()

    @property
    def error(self) -> str:
        text = str(self._matcher.exception() or self._matcher.result().get_error())
        return text.partition("\n")[0]  # the rest is the parser's state

    def mask_after(self, unseen: list[int]) -> bytes:
        if self.error:
            return b""
        matcher = self._matcher.result()
        if new := self._tokens[self._consumed :]:
            matcher.consume_tokens(new)
            self._consumed += len(new)
        if not unseen:
            return matcher.compute_bitmask()
        if not self._ends.isdisjoint(unseen) or matcher.validate_tokens(unseen) < len(unseen):
            return b""
        matcher.consume_tokens(unseen)
        mask = matcher.compute_bitmask()
        matcher.rollback(len(unseen))
        return mask
