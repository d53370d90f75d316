"""How the ranks of a worker divide a dimension of the weights."""

from typing import NamedTuple

from workers.backends.attention import AttentionShape
from workers.backends.collective import TensorParallelGroup

ALIGNMENT = 16  # of the sizes that grouped and FP8 products take


class Shard(NamedTuple):
    size: int  # of the whole
    own: range
    length: int  # of every rank's share, once zeros fill the short ones
    is_repeat: bool = False  # an earlier rank has the same share


# A plain size is whole on every rank.
Dimension = int | Shard


def as_shard(dimension: Dimension) -> Shard:
    return (
        dimension if isinstance(dimension, Shard) else Shard(dimension, range(dimension), dimension)
    )


def even_shard(size: int, ranks: TensorParallelGroup, unit: int = ALIGNMENT) -> Shard:
    return Shard(size, ranks.part(size, unit), -(-size // (unit * ranks.tp_size)) * unit)


def vocabulary_shard(size: int, ranks: TensorParallelGroup) -> Shard:
    return even_shard(size, ranks, ALIGNMENT if ranks.tp_size > 1 else 1)


def head_shards(shape: AttentionShape, ranks: TensorParallelGroup) -> tuple[Shard, Shard]:
    """Of the queries, and of the keys or the values."""
    dim, heads = shape.head_dim, shape.kv_part(ranks.rank, ranks.tp_size)
    own = range(heads.start * dim, heads.stop * dim)
    is_repeat = heads == shape.kv_part(ranks.rank - 1, ranks.tp_size)
    queries = even_shard(shape.heads * dim, ranks, dim)
    return queries, Shard(shape.kv_heads * dim, own, len(own), is_repeat)
