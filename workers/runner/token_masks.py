"""The tokens that grammars and `allowed_tokens` leave, as a bit for each, the lowest first."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from workers.backends.attention import Upload
from workers.core.arrays import Ints
from workers.core.scheduler.sampling import ALLOWED_TOKENS, GRAMMAR, SampleBatch
from workers.runner.token_lists import TokenListCache, TokenLists


class _MaskTable(NamedTuple):
    """A batch's masks. The device spreads them, so the host copies none for a row that has none."""

    masks: NDArray[np.uint8]  # the first allows every token
    mask_of_row: Ints


def token_masks(
    upload: Upload, cache: TokenListCache, batch: SampleBatch, vocab_size: int
) -> Tensor | None:
    """For each row, the bits that both its grammar and its `allowed_tokens` leave."""
    tables = []
    if batch.features & ALLOWED_TOKENS and len(rows := batch.rows_with(ALLOWED_TOKENS)):
        tables.append(cache.joined(_join_allowed, batch, rows, vocab_size))
    if batch.masks is not None:  # a draft model samples before the grammars' masks are made
        guided = [row for row in batch.rows_with(GRAMMAR).tolist() if batch.masks[row]]
        mask_of_row = np.zeros(len(batch), np.int64)
        mask_of_row[guided] = np.arange(1, len(guided) + 1)
        tables.append(_MaskTable(_stacked(batch.masks[guided].tolist(), vocab_size), mask_of_row))
    combined = None
    for table in tables:
        masks = upload(table.masks).index_select(0, upload(table.mask_of_row))
        combined = masks if combined is None else masks.bitwise_and_(combined)
    return combined


def _join_allowed(lists: list[TokenLists], rows: Ints, shape: tuple[int, int]) -> _MaskTable:
    numbers: dict[bytes, int] = {}
    mask_of_row = np.zeros(shape[0], np.int64)
    mask_of_row[rows] = [
        numbers.setdefault(own.params.allowed_tokens, len(numbers) + 1) for own in lists
    ]
    return _MaskTable(_stacked(list(numbers), shape[1]), mask_of_row)


def _stacked(masks: list[bytes], vocab_size: int) -> NDArray[np.uint8]:
    """A mask that allows every token, and then these."""
    size = -(-vocab_size // 8)
    joined = bytearray().join([b"\xff" * size, *(memoryview(mask)[:size] for mask in masks)])
    return np.frombuffer(joined, np.uint8).reshape(len(masks) + 1, size)
