"""The short way through a step, for sequences that only draw one token after another.

A stream keeps at hand what stays the same from step to step. Progress is still recorded in the
sequence and its table, so the general way can take over at any step.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

from msgspec import Struct

from kvtransfer.layout import PoolId
from workers.core.cache.block_table import BlockTable, Pages
from workers.core.scheduler.sequence import Sequence
from workers.core.scheduler.step import Chunk, SampleRequest, SampleResult, StepResult
from workers.protocol.capacity import TARGET
from workers.protocol.requests import Output, SamplingParams

if TYPE_CHECKING:
    from workers.core.scheduler.group import SequenceGroup


class Stream(Struct, eq=False):
    """A sequence that has launched a draw, and has no drafts, penalties or bad words.

    It has copies of the request's fields, since a forward pass leaves the processor's cache cold.
    """

    group: "SequenceGroup"
    sequence: Sequence
    table: BlockTable
    slot: int
    request: str
    params: SamplingParams
    stop_tokens: frozenset[int]
    banned_before: int
    cached_tokens: int
    outputs: list[Output]  # where all but its last go
    pages: dict[PoolId, Pages]  # until the next edge


class StreamBatch:
    """The streams of one step. The loops call out only at an edge of the pages, or at an end."""

    def __init__(self, block_size: int, edges: frozenset[int]) -> None:
        self.chunks: list[Chunk] = []
        self._streams: list[Stream] = []
        self._block_size, self._edges = block_size, edges

    def add(self, streams: Iterable[Stream], room: int) -> bool:
        """Plan a token for each, as far as there is room. False if a pool is short."""
        size, edges = self._block_size, self._edges
        for stream in streams:
            sequence, table = stream.sequence, stream.table
            start = table.scheduled
            if not room or start >= sequence.most_computed:
                continue
            room, end = room - 1, start + 1
            if start % size in edges:
                if not table.grow(end):
                    return False
                stream.pages = table.pages(start, end)
            draw = SampleRequest(
                stream.params,
                sequence.choice,
                end,
                sequence.prompt_tokens,
                (),
                stream.stop_tokens,
                stream.banned_before,
                stream.slot,
            )
            known = sequence.tokens[start:]  # none, if a step in flight is drawing it
            self.chunks.append(Chunk(start, end, known, stream.pages, (), None, draw))
            self._streams.append(stream)
        return True

    def launch(self) -> None:
        for stream in self._streams:
            sequence, table = stream.sequence, stream.table
            sequence.steps_in_flight += 1
            sequence.latest_draw = table.scheduled = table.scheduled + 1

    def apply(self, results: StepResult) -> list["SequenceGroup"]:
        """Take a result for each stream. Returns the group of each one that has ended."""
        size, edges, ended = self._block_size, self._edges, []
        draws = cast(list[SampleResult], results)
        for stream, chunk, drawn in zip(self._streams, self.chunks, draws, strict=True):
            sequence, end, samples = stream.sequence, chunk.end, drawn.samples
            sequence.steps_in_flight -= 1
            token = samples[0].token
            if sequence.finished or end >= sequence.most_computed or token in stream.stop_tokens:
                if not sequence.finished:
                    stream.group.apply(sequence, {TARGET: chunk}, drawn)
                ended.append(stream.group)
                continue
            sequence.tokens.append(token)
            output = Output(stream.request, sequence.choice, samples, None, stream.cached_tokens)
            stream.outputs.append(output)
            if end % size in edges:
                sequence.commit(end)
                stream.table.slide()
            else:
                stream.table.computed = end
        return ended
