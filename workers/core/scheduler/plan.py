"""The work chosen for one step, within its budgets."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from workers.core.cache.block_table import BlockTable
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.step import Chunk
from workers.core.scheduler.streams import Stream, StreamBatch
from workers.core.scheduler.tree import Tree
from workers.protocol.capacity import TARGET, Capacity

if TYPE_CHECKING:
    from workers.core.scheduler.group import SequenceGroup


class Work(NamedTuple):
    group: "SequenceGroup"
    sequence: Sequence
    chunks: dict[str, Chunk]  # by model


class Plan:
    """Making one only allocates blocks, so an unfinished plan can be thrown away."""

    def __init__(
        self, capacity: Capacity, sequences: int, prompts: int, edges: frozenset[int]
    ) -> None:
        self.streams = StreamBatch(capacity.block_size, edges)
        self.work: list[Work] = []  # all the rest
        self.sequences = sequences  # that are running
        self._block_size = capacity.block_size
        self._tokens_left = dict(capacity.batch_tokens)
        self._chunks_left = dict.fromkeys(capacity.batch_tokens, capacity.sequences)
        self._lasting_tokens_left = -(-self._tokens_left[TARGET] // (2 if prompts > 1 else 1))

    @property
    def full(self) -> bool:
        return not self.room(TARGET)

    def room(self, model: str) -> int:
        """The most tokens that one more chunk could have."""
        return self._chunks_left[model] and self._tokens_left[model]

    @contextmanager
    def lasting(self) -> Iterator[None]:
        """For work that no context limit bounds. All such work leaves half a step to prompts."""
        kept = max(0, self._tokens_left[TARGET] - self._lasting_tokens_left)
        self._tokens_left[TARGET] = offered = self._tokens_left[TARGET] - kept
        yield
        self._lasting_tokens_left -= offered - self._tokens_left[TARGET]
        self._tokens_left[TARGET] += kept

    def claim(self, table: BlockTable, goal: int) -> int:
        """Spend budget on the table's next chunk, and return where that ends."""
        model, start = table.model, table.scheduled
        if goal <= start or not self.room(model):
            return start
        self._chunks_left[model] -= 1
        end = min(goal, start + self._tokens_left[model])
        self._tokens_left[model] -= end - start
        boundary = end - end % self._block_size
        return boundary if end < goal and boundary > start else end

    def add(
        self,
        group: "SequenceGroup",
        sequence: Sequence,
        table: BlockTable,
        end: int,
        tokens: list[int],
    ) -> Chunk | None:
        """None if a pool is short."""
        if not table.grow(end):
            return None
        start = table.scheduled
        copies = table.copies if start == table.computed else []  # else already under way
        chunk = Chunk(start, end, tokens, table.pages(start, end), copies)
        if not self.work or self.work[-1].sequence is not sequence:
            self.work.append(Work(group, sequence, {}))
        self.work[-1].chunks[table.model] = chunk
        return chunk

    def add_streams(self, streams: Iterable[Stream]) -> bool:
        """False if a pool is short."""
        chunks, before = self.streams.chunks, len(self.streams.chunks)
        room = min(self._chunks_left[TARGET], self._tokens_left[TARGET])
        has_blocks = self.streams.add(streams, room)
        self._chunks_left[TARGET] -= len(chunks) - before
        self._tokens_left[TARGET] -= len(chunks) - before
        return has_blocks

    def spare(self, table: BlockTable, chunk: Chunk) -> int:
        """The tokens that `extend` could add, and leave every sequence a block to step with."""
        return min(self._tokens_left[table.model], table.reach(self.sequences) - chunk.end)

    def extend(
        self, table: BlockTable, chunk: Chunk, rows: int, tokens: list[int], tree: Tree
    ) -> None:
        """Add rows that may not be kept, after which the chunk ends in this tree."""
        self._tokens_left[table.model] -= rows
        chunk.end += rows
        has_blocks = table.grow(chunk.end)
        assert has_blocks
        chunk.tokens += tokens
        chunk.pages = table.pages(chunk.start, chunk.end)
        chunk.tree = None if tree.is_chain else tree
