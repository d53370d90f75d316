"""What a worker holds and how fast it steps, from its model's shape and its card's peak rates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.tuning.points import Point
from cluster.cli.common.trace import Row
from cluster.cli.simulate.timing import Timing
from kvtransfer.layout import Layout, PoolId
from workers.backends.collective import SINGLE_RANK_GROUP
from workers.backends.cuda.backend import CudaBackend
from workers.config.settings import WorkerConfig
from workers.engine.memory import USABLE, Memory
from workers.engine.sizing import Sizer
from workers.models.families.decoder import Decoder
from workers.protocol.capacity import TARGET
from workers.protocol.latency import attention_pairs

ELEMENT_BYTES = 2
STEP_BYTES = 4 << 30
LAYER_S = 40e-6  # for its small kernels, which more ranks do not shorten
COLLECTIVE_S = 15e-6


class Efficiency(NamedTuple):
    """The shares of a card's peak rates that a step reaches."""

    arithmetic: float = 0.5
    bandwidth: float = 0.75


@dataclass
class _Room(Memory):
    size: int

    def room_bytes(self) -> int:
        return self.size

    def peak_bytes(self, work: Callable[[], None]) -> int:
        return STEP_BYTES


@dataclass(frozen=True)
class Estimate:
    """Of one worker. Weights and bytes are those of one of its ranks."""

    point: Point
    config: WorkerConfig
    width: int

    @property
    def batch_tokens(self) -> int:
        return self.config.max_batch_tokens or CudaBackend.default_batch_tokens

    @property
    def weight_bytes(self) -> int:
        tables = 1 if self.point.model.tie_word_embeddings else 2
        layers = Decoder.layer_weights(self.point.model, self.width)
        return ELEMENT_BYTES * (sum(layers) + tables * self._head_weights)

    def pool_tokens(self) -> dict[PoolId, int]:
        """By the server's own sizer, which raises `StartupError` if a context does not fit."""
        assert self.config.max_model_len
        sizer = Sizer(self.config, self._layout, self.config.max_model_len, self.batch_tokens)
        room = _Room(int(self.point.card.gib * 2**30 * USABLE) - self.weight_bytes)
        blocks = sizer.count_blocks(room, SINGLE_RANK_GROUP, lambda: STEP_BYTES)
        return {pool: count * self.config.block_size for pool, count in blocks.items()}

    def kv_cache_tokens(self, rows: Sequence[Row]) -> int:
        """A replay has one pool, so it gets the context at which the first of ours would fill."""
        pools = self.pool_tokens().items()
        return int(min(tokens / _kept_share(rows, pool.window) for pool, tokens in pools))

    def timing(self, rows: Sequence[Row], efficiency: Efficiency) -> Timing:
        """A layer with a window counts for the share of these requests that it sees."""
        model, card, width = self.point.model, self.point.card, self.width
        flop_s = 1 / (card.flops_per_s * efficiency.arithmetic)
        byte_s = 1 / (card.memory_bytes_per_s * efficiency.bandwidth)
        layers, mixture = Decoder.layer_weights(model, width), model.design.mixture

        # A step under load has tokens enough to read every expert.
        step_s = (sum(layers) + self._head_weights) * ELEMENT_BYTES * byte_s
        collectives = 2 * model.num_hidden_layers * (width > 1)
        step_s += model.num_hidden_layers * LAYER_S + collectives * COLLECTIVE_S

        experts = layers.experts * mixture.chosen / mixture.experts if mixture else 0
        ring_bytes = collectives * 2 * (width - 1) / width * model.hidden_size * ELEMENT_BYTES
        token_s = 2 * (layers.linear + experts) * flop_s
        token_s += ring_bytes / (card.nvlink_bytes_per_s * efficiency.bandwidth)

        shape, pools = model.shape.part(width), self._layout.pools
        attending = sum(len(pool.layers) * _pair_share(rows, pool.id.window) for pool in pools)
        sizes = self._layout.token_bytes().items()
        kv_bytes = sum(size * _kept_share(rows, pool.window) for pool, size in sizes)
        return Timing(
            step_ms=1e3 * step_s,
            token_us=1e6 * token_s,
            pair_ns=1e9 * 4 * shape.heads * shape.head_dim * attending * flop_s,
            stream_us=1e6 * (token_s + 2 * self._head_weights * flop_s),
            context_ns=1e9 * kv_bytes * byte_s,
            kv_kib=kv_bytes * width / 1024,
        )

    @property
    def _head_weights(self) -> int:
        return self.point.model.vocab_size * self.point.model.hidden_size // self.width

    @property
    def _layout(self) -> Layout:
        pools = self.point.model.shape.part(self.width).pools(TARGET)
        return Layout("bfloat16", self.config.block_size, pools, {})


def _kept_share(rows: Sequence[Row], window: int | None) -> float:
    lengths = [row.prompt_tokens + row.output_tokens for row in rows]
    return sum(min(length, window or length) for length in lengths) / sum(lengths)


def _pair_share(rows: Sequence[Row], window: int | None) -> float:
    lengths = [row.prompt_tokens for row in rows]
    unseen = sum(attention_pairs(0, max(0, length - (window or length))) for length in lengths)
    return 1 - unseen / sum(attention_pairs(0, length) for length in lengths)
