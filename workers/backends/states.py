"""The tensor of a model's recurrent states, and how a batch's rows pass through them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvtransfer.layout import PoolId
from workers.core.arrays import Bools, Ints
from workers.core.cache.state_table import NO_STATE
from workers.core.scheduler.batch import Batch, StateBlocks
from workers.core.scheduler.tree import Tree


class StateSlots(NamedTuple):
    """Where some sequences' states are in one layer, before and after their tokens."""

    blocks: Tensor  # a view of the pool, as [block, head, ...]
    sources: Tensor
    destinations: Tensor | None  # None if their new states are not kept

    def select(self, sequences: slice) -> "StateSlots":
        destinations = None if self.destinations is None else self.destinations[sequences]
        return StateSlots(self.blocks, self.sources[sequences], destinations)

    def read(self) -> Tensor:
        return self.blocks[self.sources]

    def write(self, states: Tensor) -> None:
        if self.destinations is not None:
            self.blocks[self.destinations] = states


# One layer's recurrence. It takes `inputs` as [sequence, token, ...], and each sequence's length,
# after which its inputs are padding, or None if there is one token. It returns [sequence, token,
# width], with any values for the padding.
Advance = Callable[[StateSlots, Tensor, Tensor | None], Tensor]
# Runs a layer's recurrence over a batch, from `[row, ...]` to `[row, width]`.
Recur = Callable[[int, Advance, Tensor], Tensor]

# Padding included, so that no mix of lengths takes much more memory than the one long prompt that
# sizing measures. A single segment may be longer.
MAX_ROWS_AT_ONCE = 4096


class _Segment(NamedTuple):
    """Rows that follow one another, from one state to the next that is kept."""

    rows: range | list[int]
    source: int
    destination: int


class _SegmentGroup(NamedTuple):
    """Segments of about one length that do not depend on each other, on the device."""

    rows: Tensor  # [segment, token], padded with each one's last row
    output_rows: Tensor  # the same, flat, but padded with the row after the batch's last
    lengths: Tensor | None
    sources: Tensor
    destinations: Tensor | None


class StateStore:
    """The blocks of a pool of states, then one for scratch, and last one that stays zero.

    So `NO_STATE` is the index of the state before the first token.
    """

    def __init__(self, pool: PoolId, blocks: int, device: torch.device, tp_size: int) -> None:
        self.pool, self.scratch_block = pool, blocks
        shape = pool.spec.block_shape(1, tp_size)
        self.tensor = torch.empty(blocks + 2, *shape, dtype=torch.float32, device=device)
        self.tensor[NO_STATE].zero_()
        self._layers = dict(zip(pool.spec.layers, self.tensor.unbind(2), strict=True))

    def scratch_blocks(self, chunks: int) -> StateBlocks:
        sources, destinations = np.full(chunks, NO_STATE), np.full(chunks, self.scratch_block)
        return StateBlocks(sources, destinations, np.zeros(chunks, np.int64), {})

    def decode_blocks(self, batch: Batch, rows: int) -> Ints:
        """The sources and the destinations of a batch that only decodes, padded to `rows`."""
        assert batch.states and batch.only_decodes
        blocks = np.stack(self.scratch_blocks(rows)[:2])
        blocks[:, : len(batch)] = batch.states.sources, batch.states.destinations
        return blocks

    def decoding(self, blocks: Tensor) -> Recur:
        """Return the recurrence for `decode_blocks`. A graph may capture it."""
        sources, destinations = blocks

        def recur(layer: int, advance: Advance, inputs: Tensor) -> Tensor:
            slots = StateSlots(self._layers[layer], sources, destinations)
            return advance(slots, inputs[:, None], None)[:, 0]

        return recur

    def plan(self, batch: Batch, upload: Callable[[NDArray[Any]], Tensor]) -> Recur:
        """Return the recurrence for any batch."""
        if batch.only_decodes:
            return self.decoding(upload(self.decode_blocks(batch, len(batch))))
        groups = list(_groups(batch, upload))

        def recur(layer: int, advance: Advance, inputs: Tensor) -> Tensor:
            outputs = None
            for group in groups:
                slots = StateSlots(self._layers[layer], group.sources, group.destinations)
                own = advance(slots, inputs[group.rows], group.lengths).flatten(0, 1)
                if outputs is None:
                    outputs = own.new_empty(len(inputs) + 1, own.size(1))
                outputs[group.output_rows] = own
            assert outputs is not None
            return outputs[:-1]

        return recur


def _groups(batch: Batch, upload: Callable[[NDArray[Any]], Tensor]) -> Iterator[_SegmentGroup]:
    """Group a batch's segments, in an order in which each finds its source written."""
    decodes = _is_decoding(batch)
    groups: dict[tuple[int, int, bool], list[_Segment]] = defaultdict(list)
    for chunk in (~decodes).nonzero()[0].tolist():
        for turn, segment in _segments(batch, chunk):
            # Lengths within a factor of two, so that padding at most doubles the work.
            longest = 1 << (len(segment.rows) - 1).bit_length()
            groups[turn, longest, segment.destination == NO_STATE].append(segment)
    # Other chunks may begin with one row too. A group of their own would launch more kernels.
    yield from _one_row_groups(batch, decodes, groups.pop((0, 1, False), []), upload)
    for (_, longest, _), segments in sorted(groups.items()):
        at_once = max(1, MAX_ROWS_AT_ONCE // longest)
        for start in range(0, len(segments), at_once):
            yield _on_device(segments[start : start + at_once], batch.num_rows, upload)


def _is_decoding(batch: Batch) -> Bools:
    """For each chunk, whether it is one segment of one row, which the batch's columns describe."""
    states = batch.states
    assert states
    decodes: Bools = (batch.ends - batch.starts == 1) & (states.drafts == 0)
    decodes &= states.destinations != NO_STATE
    decodes[[*batch.trees, *states.inner]] = False
    return decodes


def _one_row_groups(
    batch: Batch, decodes: Bools, others: list[_Segment], upload: Callable[[NDArray[Any]], Tensor]
) -> Iterator[_SegmentGroup]:
    """The groups of the chunks that decode, and of these other segments of one row."""
    states = batch.states
    assert states
    singles = np.stack([batch.row_starts[:-1], states.sources, states.destinations], 1)[decodes]
    if others:
        singles = np.vstack([singles, [(s.rows[0], s.source, s.destination) for s in others]])
        singles = singles[singles[:, 0].argsort()]
    for start in range(0, len(singles), MAX_ROWS_AT_ONCE):
        rows, sources, destinations = upload(singles[start : start + MAX_ROWS_AT_ONCE].T.copy())
        yield _SegmentGroup(rows[:, None], rows, None, sources, destinations)


def _segments(batch: Batch, chunk: int) -> Iterator[tuple[int, _Segment]]:
    """Cut a chunk at each state that it leaves. Each segment comes with how many precede it."""
    states, tree = batch.states, batch.trees.get(chunk)
    assert states
    row, end_row = batch.row_starts[chunk : chunk + 2].tolist()
    first_tentative = end_row - (len(tree) if tree else states.drafts.item(chunk))
    shift, source = row - batch.starts.item(chunk), states.sources.item(chunk)
    cuts = sorted((shift + p, block) for p, block in states.inner.get(chunk, {}).items())
    if first_tentative > row:
        cuts.append((first_tentative, states.destinations.item(chunk)))
    for turn, (cut, destination) in enumerate(cuts):
        yield turn, _Segment(range(row, cut), source, destination)
        row, source = cut, destination
    if tree:
        for path in _paths(tree):
            yield len(cuts), _Segment([row + node for node in path], source, NO_STATE)
    elif row < end_row:
        yield len(cuts), _Segment(range(row, end_row), source, NO_STATE)


def _paths(tree: Tree) -> list[list[int]]:
    """The path to each leaf. A node that several share is computed for each."""
    parents = set(tree.parents)
    return [tree.path_to(node) for node in range(len(tree)) if node not in parents]


def _on_device(
    segments: list[_Segment], batch_rows: int, upload: Callable[[NDArray[Any]], Tensor]
) -> _SegmentGroup:
    lengths = np.array([len(segment.rows) for segment in segments])
    output_rows = np.full((len(segments), lengths.max()), batch_rows)
    for own, segment in zip(output_rows, segments, strict=True):
        own[: len(segment.rows)] = segment.rows
    last_rows = np.array([segment.rows[-1] for segment in segments])
    blocks = [[each.source for each in segments], [each.destination for each in segments]]
    sources, destinations = upload(np.array(blocks))
    return _SegmentGroup(
        upload(np.minimum(output_rows, last_rows[:, None])),
        upload(output_rows.ravel()),
        upload(lengths) if lengths.max() > 1 else None,
        sources,
        None if segments[0].destination == NO_STATE else destinations,
    )
