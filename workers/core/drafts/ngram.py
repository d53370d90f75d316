"""Drafts by look-up: what followed the last time that the sequence ended as it does now."""

from itertools import cycle, islice
from weakref import WeakKeyDictionary

import numpy as np

from workers.core.arrays import Ints
from workers.core.drafts.chain import ChainDraftScheduler, Proposals
from workers.core.scheduler.group import SequenceGroup
from workers.core.scheduler.scheduler import Scheduler
from workers.core.scheduler.sequence import Sequence
from workers.protocol.capacity import SpeculativeConfig

MATCH_LENGTHS = 3, 5, 8, 16
_POSITION_BITS = 26  # the low bits of an entry; the rest is a hash of the tokens before it
_POSITION_MASK = (1 << _POSITION_BITS) - 1
_MULTIPLIER, _UINT64_MASK = 0x9E3779B97F4A7C15, (1 << 64) - 1


class NgramIndex:
    """Finds where a prompt's n-grams end, in a time that does not grow with the prompt.

    Entries are sorted integers, since a dictionary of them would take ten times the memory.
    """

    def __init__(self, tokens: list[int]) -> None:
        ids = np.array(tokens, np.uint64)
        self._entries = {}
        hashes = np.zeros(len(ids) + 1, np.uint64)  # of the n-gram that ends at each position
        for length in range(1, min(MATCH_LENGTHS[-1], len(ids)) + 1):
            hashes = (hashes[1:] + ids[: len(ids) + 1 - length] + 1) * np.uint64(_MULTIPLIER)
            if length in MATCH_LENGTHS:
                ends = np.arange(length, len(ids) + 1, dtype=np.uint64)
                self._entries[length] = np.sort(hashes & ~np.uint64(_POSITION_MASK) | ends)

    def last_end(self, ngram: list[int], before: int) -> int:
        """Where the last occurrence before that position ends, or 0. Hashes may collide."""
        if (entries := self._entries.get(len(ngram))) is None:
            return 0
        key = 0
        for token in reversed(ngram):
            key = (key + token + 1) * _MULTIPLIER & _UINT64_MASK
        key &= ~_POSITION_MASK
        index = int(entries.searchsorted(np.uint64(key | before)))
        entry = entries.item(index - 1) if index else -1
        return entry & _POSITION_MASK if entry & ~_POSITION_MASK == key else 0


class SequenceNgrams:
    """One sequence's n-grams: those of its prompt, and those that its output has added."""

    def __init__(self, prompt: NgramIndex, prompt_tokens: int) -> None:
        self._prompt = prompt
        self._output_ends: dict[int, int] = {}  # by the hash of the n-gram
        self._indexed = prompt_tokens + 1  # n-grams that end before this are known

    def longest_match(self, tokens: list[int]) -> tuple[int, int]:
        """The length of the longest suffix that has come before, and where that last ended."""
        for end in range(self._indexed, len(tokens)):
            for length in MATCH_LENGTHS:
                if length <= end:
                    self._output_ends[hash(tuple(tokens[end - length : end]))] = end
        self._indexed = max(self._indexed, len(tokens))
        match = 0, 0
        for length in MATCH_LENGTHS:
            suffix = tokens[-length:]
            end = self._output_ends.get(hash(tuple(suffix))) or self._prompt.last_end(
                suffix, len(tokens)
            )
            if end < length or tokens[end - length : end] != suffix:
                break
            match = length, end
        return match


class NgramDraftScheduler(ChainDraftScheduler):
    """Makes its drafts on the host, with no model."""

    def __init__(self, scheduler: Scheduler, config: SpeculativeConfig) -> None:
        super().__init__(scheduler, config)
        self._prompts: WeakKeyDictionary[SequenceGroup, NgramIndex] = WeakKeyDictionary()
        self._histories: WeakKeyDictionary[Sequence, SequenceNgrams] = WeakKeyDictionary()

    def propose(self, slots: Ints, depths: Ints, nodes: Ints) -> Proposals:
        proposals = Proposals(np.zeros_like(depths), {}, {})
        for index, (slot, depth) in enumerate(zip(slots.tolist(), depths.tolist(), strict=True)):
            tokens = self._slots.tokens[slot]
            matched, end = self._history(slot).longest_match(tokens)
            if matched:
                # A short match is often chance. One near the end is a loop, which goes round again.
                drafts = list(islice(cycle(tokens[end : end + depth]), min(depth, matched - 1)))
                proposals.counts[index], proposals.tokens[slot] = len(drafts), drafts
        return proposals

    def _history(self, slot: int) -> SequenceNgrams:
        sequence, group = self._slots.sequences[slot], self._slots.groups[slot]
        if sequence not in self._histories:
            if group not in self._prompts:  # its choices share one
                self._prompts[group] = NgramIndex(sequence.prompt.tokens)
            self._histories[sequence] = SequenceNgrams(self._prompts[group], sequence.prompt_tokens)
        return self._histories[sequence]
