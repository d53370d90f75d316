"""The tokens that give a chat its turns, and an encoding in which masked text yields none."""

import secrets
from collections.abc import Callable, Iterator
from typing import Any

from tokenizers import AddedToken, Tokenizer
from tokenizers.models import WordLevel

from cluster.api.protocol.bounded_json import SLICE_CHARACTERS
from cluster.api.tokenization.masking import MaskedText, MaskTargets

_ALIAS_SYMBOLS = range(0x1D000, 0x1D0F6)  # Byzantine music, which no stand-in is taken from
_ALIAS_LENGTH = 16


class ControlTokens:
    """A tokenizer's special tokens, and those of its other added tokens that are markers.

    A prompt is encoded whole, since a piece alone could gain or lose a space. For that, a second
    tokenizer shares the model's vocabulary, and knows each control token only by a secret alias.
    The template's own control tokens are replaced by their aliases, and all else is text to it.
    """

    def __init__(
        self, backend: Tokenizer, unknown_token: int | None, is_marker: Callable[[str], bool]
    ) -> None:
        added: dict[int, AddedToken] = backend.get_added_tokens_decoder()
        aliases = {
            id: _alias_of(token)
            for id, token in added.items()
            if token.content.strip() and (token.special or is_marker(token.content))
        }
        self.mask_targets = MaskTargets([added[id].content for id in aliases])
        self._model = backend.model
        self._normalizes = backend.normalizer is not None

        # It splits a text at its added tokens, by their own rules, and does no more.
        self._finder = _with_tokens(WordLevel({"": 0}, unk_token=""), backend, [*added.values()])
        self._found = {
            self._finder.token_to_id(added[id].content): (added[id].content, alias.content)
            for id, alias in aliases.items()
        }
        renamed = added | aliases
        self._encoder = _with_tokens(self._model, backend, [*renamed.values()])
        if backend.pre_tokenizer:
            self._encoder.pre_tokenizer = backend.pre_tokenizer
        self._real_ids = {self._encoder.token_to_id(t.content): id for id, t in renamed.items()}
        # Those that are pieces of the vocabulary too, which merges could put together from text.
        self._pieces = {
            id: piece
            for id in aliases.keys() - {unknown_token}
            if (piece := self._model.id_to_token(id))
        }

    def may_be_spelt_in(self, prompt: MaskedText) -> bool:
        """Whether a prompt needs `encode`. A normalizer can make a token of other text."""
        return bool(prompt.originals) or self._normalizes

    def encode(self, prompt: MaskedText) -> list[int]:
        text, pieces, done = prompt.text, [], 0
        for start, token, alias in self._find(text):
            pieces += [text[done:start], alias]
            done = start + len(token)
        aliased = prompt.unmasked("".join([*pieces, text[done:]]))
        # Only the batch form lets go of the GIL, which the open streams need meanwhile.
        (encoding,) = self._encoder.encode_batch_fast([aliased], add_special_tokens=False)
        tokens = []
        for id in encoding.ids:
            if piece := self._pieces.get(id):
                tokens += [part.id for letter in piece for part in self._model.tokenize(letter)]
            else:
                tokens.append(self._real_ids.get(id, id))
        return tokens

    def in_order(self, text: str) -> list[str]:
        """The control tokens that a text spells. It may be huge, so it is read in slices."""
        overlap = max((len(token) for token, _ in self._found.values()), default=0)
        return [
            token
            for offset in range(0, len(text), SLICE_CHARACTERS)
            for start, token, _ in self._find(text[offset : offset + SLICE_CHARACTERS + overlap])
            if start < SLICE_CHARACTERS
        ]

    def _find(self, text: str) -> Iterator[tuple[int, str, str]]:
        """Where each control token is spelt to the letter, with its text and its alias."""
        (encoding,) = self._finder.encode_batch([text], add_special_tokens=False)
        for id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if id in self._found:
                token, alias = self._found[id]
                if (at := text.find(token, start, end)) >= 0:
                    yield at, token, alias


def _alias_of(token: AddedToken) -> AddedToken:
    alias = "".join(chr(secrets.choice(_ALIAS_SYMBOLS)) for _ in range(_ALIAS_LENGTH))
    return AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)


def _with_tokens(model: Any, like: Tokenizer, tokens: list[AddedToken]) -> Tokenizer:
    tokenizer = Tokenizer(model)  # which shares the model, and does not copy it
    if like.normalizer:
        tokenizer.normalizer = like.normalizer
    tokenizer.add_tokens(tokens)
    return tokenizer
