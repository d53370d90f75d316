"""Guides on llguidance. Compiling, and catching up with a resumed output, have their own thread."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import cached_property
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from workers.deep_threads import deep_threads
from workers.protocol import ModelLimits
from workers.scheduling.sequence import Sequence
from workers.scheduling.step import Guide


class Grammars:
    def __init__(self, folder: Path, limits: ModelLimits, on_ready: Callable[[], None]) -> None:
        self._folder, self._limits, self._on_ready = folder, limits, on_ready
        self._thread = deep_threads(1, "grammars")

    def warm_up(self) -> None:
        """Reading the vocabulary holds the interpreter's lock, and so stops every stream."""
        # A model that has none still serves, and the API refuses its grammars.
        wait([self._thread.submit(lambda: self._vocabulary)])

    def new_guides(self, grammar: str, sequences: list[Sequence]) -> list[Guide]:
        # Copies share a lexer, whose failure is for good. So no two requests share a grammar.
        compiled = self._thread.submit(lambda: LLMatcher(self._vocabulary, grammar, log_level=0))
        guides: list[Guide] = []
        for sequence in sequences:
            output = sequence.tokens[sequence.prompt_tokens :]
            matcher = self._thread.submit(_after, compiled, output)
            matcher.add_done_callback(lambda _: self._on_ready())
            guides.append(MatcherGuide(matcher, sequence.tokens, self._limits.eos_tokens))
        return guides

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        """It takes tens of megabytes, which most CPU workers need never spend."""
        tokenizer = Tokenizer.from_file(str(self._folder / "tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        size = max(self._limits.vocab_size, tokenizer.get_vocab_size())
        return LLTokenizer(tokenizer.to_str(), size, sorted(self._limits.eos_tokens))


def _after(compiled: Future[LLMatcher], output: list[int]) -> LLMatcher:
    matcher = compiled.result().deep_copy()
    matcher.consume_tokens(output)
    return matcher


class MatcherGuide:
    def __init__(self, matcher: Future[LLMatcher], tokens: list[int], ends: frozenset[int]) -> None:
        self._matcher, self._tokens, self._ends = matcher, tokens, ends
        self._consumed = len(tokens)
        self._error_ahead = ""

    @property
    def is_ready(self) -> bool:
        return self._matcher.done()

    @property
    def error(self) -> str:
        text = self._error_ahead or str(
            self._matcher.exception() or self._matcher.result().get_error()
        )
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
        # Not by a rollback, after which llguidance may give the mask of the branch that it left.
        ahead = matcher.deep_copy()
        ahead.consume_tokens(unseen)
        mask = ahead.compute_bitmask()
        self._error_ahead = ahead.get_error()
        return mask
