"""A `TableStorage` reports every change of its block ids."""

import pytest

from workers.core.cache.table_storage import LINE_BLOCKS, TableStorage


def test_block_ids_cannot_be_written_without_a_note():
    storage = TableStorage(1)
    storage.allocate_region(8)
    with pytest.raises(ValueError, match="read-only"):
        storage.block_ids[0][0] = 1


def test_a_hand_off_that_reserves_blocks_while_changes_are_taken_is_not_lost():
    storage = TableStorage(1)
    storage.allocate_region(LINE_BLOCKS)
    storage.write_block(0, 0, 5)

    class Interrupted(dict):
        def popitem(self):
            line = super().popitem()
            if storage.block_ids[0, 1] == 0:
                storage.write_blocks(0, storage.allocate_region(100), [7] * 100)
                storage.write_block(0, 1, 6)
            return line

    storage._changed_lines, copy = Interrupted(storage._changed_lines), [0] * 1000
    for changes in storage.take_changes(), storage.take_changes():
        for position, block in zip(changes.positions, changes.block_ids[0], strict=True):
            copy[position] = block
    assert copy[: LINE_BLOCKS + 100] == [5, 6] + [0] * (LINE_BLOCKS - 2) + [7] * 100
    assert not len(storage.take_changes().positions)
