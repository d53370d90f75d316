"""Where recent prompts and their hits have ended. It outlasts the blocks themselves."""

from collections import OrderedDict
from itertools import compress, count
from typing import NamedTuple

MAX_ENTRIES = 4096
MAX_TURN_BLOCKS = 512  # bounds the search for a conversation's previous turn


class PrefixHistory(NamedTuple):
    """What the router has seen before of one request's prompt."""

    uses: int  # earlier requests whose longest hit ended at the same block
    seen_tokens: int  # the longest prefix that was an earlier prompt, or is cached


class History:
    """A bounded record of the blocks at which recent prompts and their cache hits ended."""

    def __init__(self) -> None:
        self._uses: OrderedDict[bytes, int] = OrderedDict()

    def add(self, hashes: list[bytes], hit_tokens: int, block_size: int) -> PrefixHistory:
        """Record a prompt and its longest hit, and return what was known of it before."""
        hit = hit_tokens // block_size
        # Search back from the prompt's end. These iterators run in C, and this is on every request.
        tail = hashes[max(hit, len(hashes) - MAX_TURN_BLOCKS) :]
        is_known = map(self._uses.__contains__, reversed(tail))
        seen = next(compress(count(len(hashes), -1), is_known), hit)
        uses = self._record(hashes[hit - 1], 1) if hit else 0
        if hashes:
            self._record(hashes[-1], 0)
        return PrefixHistory(uses, seen * block_size)

    def _record(self, block_hash: bytes, more_uses: int) -> int:
        """Add to a block's uses and mark it as recent. Returns its earlier count."""
        uses = self._uses.pop(block_hash, 0)
        self._uses[block_hash] = uses + more_uses
        if len(self._uses) > MAX_ENTRIES:
            self._uses.popitem(last=False)
        return uses
