"""A step's pass through recurrent state takes a bounded amount of memory, whatever its chunks."""

from unittest import mock

import numpy as np
import pytest
import torch

from kvtransfer.cache_specs import RecurrentStateSpec
from kvtransfer.layout import PoolId
from workers.backends import states
from workers.backends.states import MAX_ROWS_AT_ONCE, StateSlots, StateStore
from workers.backends.torch import delta_rule
from workers.core.arrays import ints
from workers.core.scheduler.batch import Batch, StateBlocks


def test_padding_does_not_multiply_the_rows_that_advance_at_once():
    store = StateStore(PoolId("target", RecurrentStateSpec((0,), 1, 1)), 0, torch.device("cpu"), 1)
    ends = ints(256, *[129] * 29)
    batch = Batch(16, np.zeros_like(ends), ends, {}, states=store.scratch_blocks(len(ends)))
    sizes, rows = [], torch.arange(batch.num_rows)[:, None]

    def advance(slots, inputs, lengths):
        sizes.append(inputs.numel())
        return inputs

    assert torch.equal(store.plan(batch, torch.from_numpy)(0, advance, rows), rows)
    assert max(sizes) <= MAX_ROWS_AT_ONCE


def test_decoding_rows_beside_a_prompt_advance_together_with_no_segment_each():
    store = StateStore(PoolId("target", RecurrentStateSpec((0,), 1, 1)), 0, torch.device("cpu"), 1)
    lengths, drafts = ints(1, 3, *[1] * 254, 40), ints(0, 2, *[0] * 255)
    blocks = StateBlocks(np.arange(257), np.arange(257) + 1000, drafts, {})
    batch = Batch(16, np.full(257, 100), 100 + lengths, {}, states=blocks)
    calls, rows = [], torch.arange(batch.num_rows)[:, None]

    def advance(slots, inputs, lengths):
        calls.append((slots, inputs))
        return inputs

    with mock.patch.object(states, "_Segment", wraps=states._Segment) as segment:
        assert torch.equal(store.plan(batch, torch.from_numpy)(0, advance, rows), rows)
    assert segment.call_count == 3  # the prompt, the drafts, and their root
    assert [inputs.shape[:2] for _, inputs in calls] == [(256, 1), (1, 40), (1, 2)]
    slots, inputs = calls[0]
    assert inputs.flatten().tolist() == batch.row_starts[:256].tolist()
    assert slots.sources.tolist() == (slots.destinations - 1000).tolist() == list(range(256))


@pytest.mark.parametrize("lengths", [None, torch.tensor([3, 1, 2, 3, 2])])
def test_the_delta_rule_copies_only_some_matrices_at_once(monkeypatch, lengths):
    torch.manual_seed(0)
    leading, pool = (5, 1 if lengths is None else 3, 2), torch.rand(10, 2, 4, 2, 4)
    q, k, v = torch.rand(*leading, 4), torch.rand(*leading, 4), torch.rand(*leading, 2, 4)
    inputs = delta_rule.DeltaInputs(q, k, v, -torch.rand(*leading, 2), torch.rand(*leading, 2))

    def run():
        slots = StateSlots(pool.clone(), torch.arange(5), torch.arange(5, 10))
        return delta_rule.delta_rule(slots, inputs, lengths), slots.blocks

    whole, copied, read = run(), [], StateSlots.read

    def note_read(slots):
        copied.append(len(slots.sources))
        return read(slots)

    monkeypatch.setattr(StateSlots, "read", note_read)
    monkeypatch.setattr(delta_rule, "MAX_SEQUENCES_AT_ONCE", 2)
    torch.testing.assert_close(run(), whole)
    assert copied == [2, 2, 1]
