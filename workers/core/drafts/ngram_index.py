"""Finds where a sequence's last tokens occurred before, without reading its whole context."""

from array import array
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

MATCH_LENGTHS = 3, 5, 8, 16
_OVERLAP = MATCH_LENGTHS[-1] - 1  # the most tokens that an n-gram has before its last

# An entry's bits, from the highest: its piece, its n-gram's hash, and its offset in the piece.
_PIECE_SHIFT, _OFFSET_BITS = 50, 11
_OFFSET_MASK = (1 << _OFFSET_BITS) - 1
_HASH_SHIFT = 64 - _PIECE_SHIFT + _OFFSET_BITS  # keeps the high bits, which are the well mixed ones
_MULTIPLIER, _UINT64_MASK = 0x9E3779B97F4A7C15, (1 << 64) - 1
PIECE_TOKENS = 1 << _OFFSET_BITS


class Match(NamedTuple):
    """An earlier occurrence of the sequence's last tokens."""

    length: int
    end: int


class NgramIndex:
    """The n-grams that end in a range of a text's pieces, which are added one at a time.

    Entries are sorted integers, since a dictionary of them would take ten times the memory.
    They sort by piece first, so a new piece moves no other, and one call searches them all.
    """

    def __init__(self, first_piece: int, end_piece: int) -> None:
        self._first_piece = self.next_piece = first_piece
        self.end_piece = end_piece
        rows = np.empty((len(MATCH_LENGTHS), (end_piece - first_piece) * PIECE_TOKENS), np.uint64)
        self._entries = dict(zip(MATCH_LENGTHS, rows, strict=True))
        self._piece_bits = np.zeros(0, np.uint64)  # of those added

    def add_piece(self, tokens: list[int]) -> None:
        start = self.next_piece * PIECE_TOKENS
        own = array("I", tokens[max(0, start - _OVERLAP) : start + PIECE_TOKENS])
        ids = np.zeros(_OVERLAP + PIECE_TOKENS, np.uint64)  # 0 stands before the text's start
        ids[-len(own) :] = np.add(own, 1)
        piece_bits = np.uint64(self.next_piece << _PIECE_SHIFT)
        places = np.arange(PIECE_TOKENS, dtype=np.uint64) | piece_bits
        filled = len(self._piece_bits) * PIECE_TOKENS
        hashes = np.zeros(PIECE_TOKENS, np.uint64)  # of the n-gram that ends with each token
        for back in range(_OVERLAP + 1):
            hashes += ids[_OVERLAP - back : len(ids) - back]
            hashes *= np.uint64(_MULTIPLIER)
            if (entries := self._entries.get(back + 1)) is not None:
                piece = np.sort(hashes >> _HASH_SHIFT << _OFFSET_BITS | places)
                entries[filled : filled + PIECE_TOKENS] = piece
        self._piece_bits = np.append(self._piece_bits, piece_bits)
        self.next_piece += 1

    def ends(self, ngram: list[int]) -> Iterator[int]:
        """Where it ends, from the last. Hashes may collide."""
        if not len(self._piece_bits):
            return
        hashed = 0
        for token in reversed(ngram):
            hashed = (hashed + token + 1) * _MULTIPLIER & _UINT64_MASK
        entries = self._entries[len(ngram)][: len(self._piece_bits) * PIECE_TOKENS]
        keys = self._piece_bits | np.uint64(hashed >> _HASH_SHIFT << _OFFSET_BITS)
        firsts, ends = entries.searchsorted(keys), entries.searchsorted(keys + (_OFFSET_MASK + 1))
        for piece in (ends > firsts).nonzero()[0][::-1].tolist():
            start = (self._first_piece + piece) * PIECE_TOKENS
            for index in reversed(range(firsts.item(piece), ends.item(piece))):
                yield start + (entries.item(index) & _OFFSET_MASK) + 1


def whole_pieces(tokens: int) -> int:
    """The pieces before a text's last token, with which no earlier occurrence can end."""
    return (tokens - 1) // PIECE_TOKENS


class SequenceNgrams:
    """One sequence's n-grams. Its whole pieces are indexed, and the tail after them is scanned.

    A piece that `add_piece` has yet to reach gives no matches.
    """

    def __init__(self, prompt: NgramIndex, most_tokens: int) -> None:
        self._prompt = prompt  # which a request's choices share
        self._own = NgramIndex(prompt.end_piece, whole_pieces(most_tokens))
        self._tail, self._tail_start = array("I"), 0

    def is_behind(self, tokens: list[int]) -> bool:
        return self._growing_index().next_piece < whole_pieces(len(tokens))

    def add_piece(self, tokens: list[int]) -> None:
        self._growing_index().add_piece(tokens)

    def matches(self, tokens: list[int], most: int) -> list[Match]:
        """Up to `most` that end in different places: the longest first, and of those the latest."""
        tail = self._read_tail(tokens)
        lengths: dict[int, int] = {}  # by end
        for length in MATCH_LENGTHS:
            if length >= len(tokens):
                break
            suffix = tokens[-length:]
            in_tail = self._ends_in_tail(tail, length, whole_pieces(len(tokens)) * PIECE_TOKENS)
            ends = islice(chain(in_tail, self._own.ends(suffix), self._prompt.ends(suffix)), most)
            found = [end for end in ends if end >= length and tokens[end - length : end] == suffix]
            if not found:
                break
            lengths |= dict.fromkeys(found, length)
        return sorted((Match(length, end) for end, length in lengths.items()), reverse=True)[:most]

    def _growing_index(self) -> NgramIndex:
        return self._prompt if self._prompt.next_piece < self._prompt.end_piece else self._own

    def _read_tail(self, tokens: list[int]) -> bytes:
        start = max(0, whole_pieces(len(tokens)) * PIECE_TOKENS - _OVERLAP)
        if start != self._tail_start:
            self._tail, self._tail_start = array("I"), start
        self._tail.fromlist(tokens[start + len(self._tail) :])
        return self._tail.tobytes()

    def _ends_in_tail(self, tail: bytes, length: int, after: int) -> Iterator[int]:
        """Where the tail's last `length` tokens ended before, from the last back to `after`."""
        size = self._tail.itemsize
        ngram, end = tail[-length * size :], len(tail)
        first = max(0, after + 1 - length - self._tail_start) * size
        while (start := tail.rfind(ngram, first, end - 1)) >= 0:
            end = start + len(ngram)
            if end % size == 0:  # or else the bytes match across the edges of tokens
                yield self._tail_start + end // size
