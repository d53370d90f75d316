"""Trees in the two forms that FlashInfer's prefill takes: items, and packed masks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from workers.backends.attention import Upload
from workers.backends.spans import Span
from workers.core.scheduler.batch import Batch
from workers.core.scheduler.tree import ROOT, Tree

# The kernel skips to the tile of keys that lies `max_item_len` before its queries, and loads that
# tile with no bounds check. If it reached past the sequence, a NaN there would survive the mask.
LARGEST_KEY_TILE = 512
MAX_ITEM_TOKENS = np.iinfo(np.uint16).max - LARGEST_KEY_TILE


def is_items(tree: Tree) -> bool:
    """Whether a tree is only paths from the root, laid end to end."""
    if max(tree.depths) > MAX_ITEM_TOKENS:
        return False
    return all(parent in (ROOT, node - 1) for node, parent in enumerate(tree.parents))


def item_options(batch: Batch, upload: Upload) -> dict[str, Any]:
    """The multi-item mode, for a pool with no window. Chunks without items are all prefix."""
    depths = [
        batch.trees[chunk].depths if chunk in batch.trees else [] for chunk in range(len(batch))
    ]
    table = np.zeros((len(batch), max(map(len, depths))), np.uint16)
    for row, own in zip(table, depths, strict=True):
        row[: len(own)] = own
    prefixes = batch.ends - [len(own) for own in depths]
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
        assert span.mask is not None
        sees = np.ones((span.tokens, span.end), np.bool_)
        sees[:, -span.mask.shape[1] :] = span.mask
        masks.append(np.packbits(sees, bitorder="little"))
    return np.concatenate(masks), np.cumsum([0, *map(len, masks)], dtype=np.int32)
