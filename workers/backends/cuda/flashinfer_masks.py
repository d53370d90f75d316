"""Trees in the two forms that FlashInfer's prefill takes: items, and packed masks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from workers.backends.attention import Upload
from workers.backends.spans import Span
from workers.core.scheduler.step import Chunk
from workers.core.scheduler.tree import ROOT

# The kernel skips to the tile of keys that lies `max_item_len` before its queries, and loads that
# tile with no bounds check. If it reached past the sequence, a NaN there would survive the mask.
LARGEST_KEY_TILE = 512
MAX_ITEM_TOKENS = np.iinfo(np.uint16).max - LARGEST_KEY_TILE


def ends_in_items(chunk: Chunk) -> bool:
    """Whether its tree is only paths from the root, laid end to end."""
    tree = chunk.tree
    if not tree or max(tree.depths) > MAX_ITEM_TOKENS:
        return False
    return all(parent in (ROOT, node - 1) for node, parent in enumerate(tree.parents))


def item_options(chunks: list[Chunk], upload: Upload) -> dict[str, Any]:
    """For a pool with no window. The mode holds for a whole batch: other chunks are all prefix."""
    depths = [chunk.tree.depths if chunk.tree else [] for chunk in chunks]
    table = np.zeros((len(chunks), max(map(len, depths))), np.uint16)
    for row, own in zip(table, depths, strict=True):
        row[: len(own)] = own
    prefixes = [chunk.end - len(own) for chunk, own in zip(chunks, depths, strict=True)]
    return {
        "prefix_len_ptr": upload(np.array(prefixes, np.uint32)),
        "token_pos_in_items_ptr": upload(table.ravel()),
        "token_pos_in_items_len": table.shape[1],
        "max_item_len_ptr": upload(table.max(axis=1) + np.uint16(LARGEST_KEY_TILE)),
    }


def packed_masks(spans: list[Span]) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """The bits, and each span's first byte. FlashInfer's own packing compiles, and syncs."""
    masks = []
    for span in spans:
        assert span.sees is not None
        sees = np.ones((span.tokens, span.chunk.end), np.bool_)
        sees[:, -span.sees.shape[1] :] = span.sees
        masks.append(np.packbits(sees, bitorder="little"))
    return np.concatenate(masks), np.cumsum([0, *map(len, masks)], dtype=np.int32)
