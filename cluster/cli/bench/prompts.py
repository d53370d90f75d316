"""Random prompts of a given length, made with no tokenizer."""

from itertools import cycle, islice
from typing import cast

import numpy as np

from cluster.cli.bench.outcome import BenchPrompt, BenchResult, Messages
from cluster.cli.bench.settings import VOCAB_SIZE, PromptForm
from cluster.cli.common.trace import ID_TOKENS, TraceRow

FIRST_TOKEN = 100  # many vocabularies begin with their special tokens

# Words so common that, after a space, each is one token to the usual tokenizers.
_TEXT = """
    air and arm art back bad bank bed big bird black blue boat body book box boy call car case cat
    city cold come cut dark day deep dog door down dry early earth east end eye face far farm fast
    field fire fish food foot free full game girl give gold good green hair hand hard head help high
    home hot house ice job key king land last law left life light line long low man map milk moon
    name near new night north old open page park plan play rain read red rest river road rock room
    run sea ship short small snow song south star stone sun table time top town tree walk wall warm
    water west white wind wood word work year
"""
WORDS = [f" {word}" for word in _TEXT.split()]

_SHARED, _OWN, _BLOCK = range(3)


class Prompts:
    """Makes a run's prompts.

    A stretch of tokens depends only on the seed and its name, not on what was drawn before.
    """

    def __init__(
        self, seed: int, form: PromptForm = "tokens", vocab_size: int = VOCAB_SIZE
    ) -> None:
        self._seed = seed
        self._form = form
        self._bounds = (FIRST_TOKEN, vocab_size) if form == "tokens" else (0, len(WORDS))

    def make(self, number: int, own_tokens: int, shared_tokens: int = 0) -> BenchPrompt:
        shared = self._draw(_SHARED, 0, shared_tokens)
        return self._render(shared + self._draw(_OWN, number, own_tokens))

    def of_row(self, row: TraceRow, scale: float, length: int) -> BenchPrompt:
        """Make the prompt of a trace's row.

        The blocks that its ids name are scaled too, so rows share as large a part as before.
        """
        tokens: list[int] = []
        for place, id in enumerate(row.ids, 1):
            end = min(length, round(place * ID_TOKENS * scale))
            tokens += self._draw(_BLOCK, id % 2**64, end - len(tokens))
        return self._render(tokens + self._draw(_OWN, row.line, length - len(tokens)))

    def _draw(self, kind: int, name: int, count: int) -> list[int]:
        if not count:
            return []
        rng = np.random.default_rng([self._seed, kind, name])
        return cast(list[int], rng.integers(*self._bounds, count).tolist())

    def _render(self, tokens: list[int]) -> BenchPrompt:
        if self._form == "tokens":
            return tokens
        text = "".join([WORDS[token] for token in tokens])
        return text if self._form == "text" else [{"role": "user", "content": text}]


def continued(last: BenchResult, new: BenchPrompt) -> BenchPrompt:
    """Return a conversation's next prompt: the last, the server's own answer, and a new turn."""
    before = last.call.prompt
    if isinstance(new, str):
        return f"{before}{last.text}{new}"
    if isinstance(new[0], dict):
        answer = {"role": "assistant", "content": last.text}
        return cast(Messages, [*before, answer, *new])
    # Where a server returns no ids, others stand in for them, so that the length is still right.
    ids = last.token_ids or islice(cycle(new), last.output_tokens)
    return cast(list[int], [*before, *ids, *new])
