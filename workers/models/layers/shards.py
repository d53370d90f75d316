"""How the ranks of a worker divide a dimension of the weights."""

from typing import NamedTuple

from workers.backends.attention import AttentionShape
from workers.backends.collective import Ranks

ALIGNMENT = 16  # of the sizes that grouped and FP8 products take


class Cut(NamedTuple):
    size: int  # of the whole
    own: range
    length: int  # of every rank's share, once zeros fill the short ones
    is_repeat: bool = False  # an earlier rank has the same share


# A plain size is whole on every rank.
Dimension = int | Cut


def as_cut(dimension: Dimension) -> Cut:
    return dimension if isinstance(dimension, Cut) else Cut(dimension, range(dimension), dimension)


def even_cut(size: int, ranks: Ranks, unit: int = ALIGNMENT) -> Cut:
    return Cut(size, ranks.part(size, unit), -(-size // (unit * ranks.width)) * unit)


def vocabulary_cut(size: int, ranks: Ranks) -> Cut:
    return even_cut(size, ranks, ALIGNMENT if ranks.width > 1 else 1)


def head_cuts(shape: AttentionShape, ranks: Ranks) -> tuple[Cut, Cut]:
    """Of the queries, and of the keys or the values."""
    dim, heads = shape.head_dim, shape.kv_part(ranks.rank, ranks.width)
    own = range(heads.start * dim, heads.stop * dim)
    is_repeat = heads == shape.kv_part(ranks.rank - 1, ranks.width)
    queries = even_cut(shape.heads * dim, ranks, dim)
    return queries, Cut(shape.kv_heads * dim, own, len(own), is_repeat)
