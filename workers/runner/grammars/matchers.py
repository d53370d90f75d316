"""The parser states of all the sequences of one call, copied from one compiled grammar."""

from llguidance import LLMatcher, LLTokenizer

from workers.runner.grammars.messages import Compile, Query


class GrammarError(Exception):
    """A sequence cannot go on from its output."""


class Matchers:
    """The llguidance matcher of each sequence of one API call.

    The matchers share a lexer, whose failure is permanent. So no two calls share a compiled
    grammar.
    """

    def __init__(self, vocabulary: LLTokenizer, spec: Compile) -> None:
        self._vocabulary, self._spec = vocabulary, spec
        self._eos_tokens = frozenset(vocabulary.eos_tokens)
        self._allowed = int.from_bytes(spec.allowed_tokens, "little") or -1  # -1 allows all
        self._outputs: dict[int, list[int]] = {}
        self._compile()

    def __contains__(self, sequence: int) -> bool:
        return sequence in self._outputs

    def forget(self, sequence: int) -> None:
        self._outputs.pop(sequence, None)
        self._matchers.pop(sequence, None)

    def mask(self, query: Query) -> bytes | None:
        """Return the query's mask, in the form that `Reply` describes.

        Only a fault in the output itself raises, since a draft may never be accepted.
        """
        self._outputs.setdefault(query.sequence, []).extend(query.new_tokens)
        try:
            return self._mask(query.sequence, query.new_tokens, query.unseen)
        except GrammarError as error:
            if "lexer" not in str(error):
                raise
        # It may have run out of states that other sequences or rejected drafts had used.
        self._compile()
        return self._mask(query.sequence, [], query.unseen)

    def _compile(self) -> None:
        self._compiled = LLMatcher(self._vocabulary, self._spec.grammar, log_level=0)
        self._matchers: dict[int, LLMatcher] = {}
        _check(self._compiled)

    def _mask(self, sequence: int, new_tokens: list[int], unseen: list[int]) -> bytes | None:
        output = self._outputs[sequence]
        if sequence not in self._matchers:
            self._matchers[sequence], new_tokens = self._compiled.deep_copy(), output
        matcher = self._matchers[sequence]
        for token in new_tokens:  # singly, since each call holds the GIL from the budget's checks
            matcher.consume_token(token)
        _check(matcher)
        if not unseen:
            return self._next_tokens(matcher, output)
        # Not by a rollback, after which llguidance may give the mask of the branch that it left.
        ahead = matcher.deep_copy()
        try:
            if not self._eos_tokens.isdisjoint(unseen) or ahead.validate_tokens(unseen) < len(
                unseen
            ):
                _check(ahead)
                return b""
            ahead.consume_tokens(unseen)
            return self._next_tokens(ahead, output + unseen if self._spec.bad_words else output)
        except GrammarError:
            return None

    def _next_tokens(self, matcher: LLMatcher, output: list[int]) -> bytes:
        mask = matcher.compute_bitmask()
        _check(matcher)
        # The sampler applies these bans, but cannot tell anyone that they leave it nothing.
        if self._spec.allowed_tokens or self._spec.bad_words:
            left = int.from_bytes(mask, "little") & self._allowed
            for *start, last in self._spec.bad_words:
                if output[-len(start) :] == start:
                    left &= ~(1 << last)
            if not left:
                raise GrammarError("bad_words or allowed_token_ids forbid all that it allows next")
        return mask


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise GrammarError(matcher.get_error().partition("\n")[0])  # the rest is the parser's state
