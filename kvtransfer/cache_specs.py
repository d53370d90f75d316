"""Cache specs: everything that differs between one kind of KV pool and another.

The scheduler, the router, sizing and the hand-off ask a pool's spec, and never look at its kind.
To add a kind, subclass `CacheSpec` and add it to `AnyCacheSpec`. Recurrent state also has a block
table (`workers/core/cache/state_table.py`) and a planner (`workers/backends/states.py`).
"""

import math
from typing import ClassVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from kvtransfer.blocks import Footprint, blocks_for

Positions = NDArray[np.int64]

STATES_PER_SEQUENCE = 2  # the blocks of a state pool that a running sequence writes
# A chat's next turn may differ this far before the end of the last prompt, since many templates
# drop an answer's reasoning, and with it the tag that the generation prompt ended with.
GENERATION_PROMPT_TOKENS = 16


class CacheSpec(Struct, frozen=True, tag=True, array_like=True, cache_hash=True):
    """Describes one pool of the whole model, and so is the same on every rank."""

    # Whether every token reads all earlier blocks. If so, a block is useless without those before
    # it, and sequences that share a block go on sharing it until they end.
    needs_whole_prefix: ClassVar[bool]
    # Whether a block is the state after some prefix, and not the entries of a few tokens. Such a
    # pool has blocks at only a few positions, and a sequence needs no more of them as it grows.
    holds_states: ClassVar[bool] = False
    # The most blocks of states that a request holds and its sequences do not advance.
    fixed_blocks: ClassVar[int] = 0

    layers: tuple[int, ...]

    @property
    def visible_tokens(self) -> int | None:
        """How far back a token reads, if not to the start. `/status` shows it as the window."""
        return None

    @property
    def name(self) -> str:
        """The kind of pool, in words for an operator."""
        raise NotImplementedError

    def element_bytes(self, kv_element_bytes: int) -> int:
        """The size of a block's elements, on a worker that keeps keys and values in this size."""
        return kv_element_bytes

    def block_shape(self, block_size: int, tp_size: int = 1) -> tuple[int, ...]:
        """The shape of one rank's part of a block, which is contiguous in the whole block."""
        raise NotImplementedError

    def rank_offset(self, block_size: int, rank: int, tp_size: int) -> int:
        """The element of the whole block at which a rank's part begins."""
        raise NotImplementedError

    def first_needed_block(self, position: int, block_size: int) -> int:
        """The earliest block that the token at `position` reads.

        This is the hit rule too: a prefix is a hit if the pool has every block from here on.
        """
        raise NotImplementedError

    def first_needed_blocks(self, positions: Positions, block_size: int) -> Positions:
        """`first_needed_block` for each of many positions."""
        raise NotImplementedError

    def needed_until(self, block: int, block_size: int) -> float:
        """The first position that no longer reads this block."""
        raise NotImplementedError

    def peak_blocks(self, footprint: Footprint, block_size: int, chunk_tokens: int) -> int:
        """The most blocks that a request holds at a time."""
        raise NotImplementedError

    def handoff_tokens(self, tokens: int) -> int:
        """About how many tokens' worth of bytes a hand-off of `tokens` sends."""
        raise NotImplementedError

    def handoff_blocks(self, tokens: int, block_size: int) -> range:
        """The blocks that a worker needs in order to go on from `tokens` computed elsewhere.

        They are counted from the last block boundary, or a repeat of the prompt would miss there.
        """
        first = self.first_needed_block(tokens - tokens % block_size, block_size)
        return range(first, blocks_for(tokens, block_size))

    def checkpoints(self, prompt_tokens: int, block_size: int) -> list[int]:
        """The positions in a prompt whose states a later request is likely to start from."""
        return []

    def handoff_states(self, tokens: int, block_size: int) -> list[int]:
        """The positions whose states a hand-off of `tokens` sends."""
        return []

    def blocks_after_rollback(self, computed: int, block_size: int) -> int:
        """Where a table ends once the tokens after `computed`, such as drafts, are dropped."""
        return blocks_for(computed, block_size)


class AttentionSpec(CacheSpec, frozen=True):
    """Keys and values. A block is `[kv_head, layer, 2, token, dim]`, and ranks divide the heads."""

    kv_heads: int
    head_dim: int

    def block_shape(self, block_size: int, tp_size: int = 1) -> tuple[int, ...]:
        heads = len(kv_heads_of_rank(self.kv_heads, 0, tp_size))
        return heads, len(self.layers), 2, block_size, self.head_dim

    def rank_offset(self, block_size: int, rank: int, tp_size: int) -> int:
        first_head = kv_heads_of_rank(self.kv_heads, rank, tp_size).start
        return first_head * math.prod(self.block_shape(block_size)[1:])


class FullAttentionSpec(AttentionSpec, frozen=True):
    """Layers in which a token attends to every earlier one."""

    needs_whole_prefix = True
    window: ClassVar[None] = None

    @property
    def name(self) -> str:
        return "full attention"

    def first_needed_block(self, position: int, block_size: int) -> int:
        return 0

    def first_needed_blocks(self, positions: Positions, block_size: int) -> Positions:
        return np.zeros(len(positions), np.int64)

    def needed_until(self, block: int, block_size: int) -> float:
        return math.inf

    def peak_blocks(self, footprint: Footprint, block_size: int, chunk_tokens: int) -> int:
        return _all_blocks(footprint, block_size) + _copy_sources(footprint)

    def handoff_tokens(self, tokens: int) -> int:
        return tokens


class LatentAttentionSpec(FullAttentionSpec, frozen=True):
    """Layers that cache one latent for each token, from which every head reads keys and values.

    It counts as a single KV head of `head_dim`, RoPE's part included, so every rank has it whole.
    """

    @property
    def name(self) -> str:
        return "latent attention"

    def block_shape(self, block_size: int, tp_size: int = 1) -> tuple[int, ...]:
        return 1, len(self.layers), 1, block_size, self.head_dim


class SlidingWindowSpec(AttentionSpec, frozen=True):
    """Layers in which a token attends to the last `window` tokens, itself included."""

    needs_whole_prefix = False

    window: int

    @property
    def visible_tokens(self) -> int:
        return self.window

    @property
    def name(self) -> str:
        return f"window {self.window}"

    def first_needed_block(self, position: int, block_size: int) -> int:
        return max(0, position - self.window + 1) // block_size

    def first_needed_blocks(self, positions: Positions, block_size: int) -> Positions:
        firsts: Positions = np.maximum(positions - (self.window - 1), 0) // block_size
        return firsts

    def needed_until(self, block: int, block_size: int) -> float:
        return (block + 1) * block_size + self.window - 1

    def peak_blocks(self, footprint: Footprint, block_size: int, chunk_tokens: int) -> int:
        ahead = max(chunk_tokens, block_size, footprint.tentative)
        windows = footprint.sequences * (blocks_for(self.window - 1 + ahead, block_size) + 1)
        return min(windows, _all_blocks(footprint, block_size)) + _copy_sources(footprint)

    def handoff_tokens(self, tokens: int) -> int:
        return min(tokens, self.window)


class RecurrentStateSpec(CacheSpec, frozen=True):
    """Layers that carry a state of a fixed size from each token to the next.

    A block is `[head, layer, head_size]` in float32, and ranks divide the heads. A cached one is
    the state at a block boundary, under the hash of the block that ends there.
    """

    needs_whole_prefix = False
    holds_states = True
    fixed_blocks = 4  # its hit, its `checkpoints`, and the end of a prefix that others share
    window: ClassVar[None] = None

    heads: int
    head_size: int

    @property
    def name(self) -> str:
        return "recurrent state"

    def element_bytes(self, kv_element_bytes: int) -> int:
        return 4  # a state adds up every token's rounding error

    def block_shape(self, block_size: int, tp_size: int = 1) -> tuple[int, ...]:
        return self.heads // tp_size, len(self.layers), self.head_size

    def rank_offset(self, block_size: int, rank: int, tp_size: int) -> int:
        return rank * math.prod(self.block_shape(block_size, tp_size))

    def first_needed_block(self, position: int, block_size: int) -> int:
        return max(0, position - 1) // block_size

    def peak_blocks(self, footprint: Footprint, block_size: int, chunk_tokens: int) -> int:
        return STATES_PER_SEQUENCE * footprint.sequences + self.fixed_blocks

    def handoff_tokens(self, tokens: int) -> int:
        return min(tokens, 2)  # one token's worth is a whole state

    def checkpoints(self, prompt_tokens: int, block_size: int) -> list[int]:
        ends = prompt_tokens - GENERATION_PROMPT_TOKENS, prompt_tokens - 1
        return sorted({end - end % block_size for end in ends if end >= block_size})

    def handoff_states(self, tokens: int, block_size: int) -> list[int]:
        """The first checkpoint goes too, since it serves the next turn whatever the template."""
        return sorted({*self.checkpoints(tokens + 1, block_size)[:1], tokens})


# Messages are decoded against this union.
AnyCacheSpec = FullAttentionSpec | LatentAttentionSpec | SlidingWindowSpec | RecurrentStateSpec


def attention_spec(
    window: int | None, layers: tuple[int, ...] = (0,), kv_heads: int = 1, head_dim: int = 1
) -> AnyCacheSpec:
    if window is None:
        return FullAttentionSpec(layers, kv_heads, head_dim)
    return SlidingWindowSpec(layers, kv_heads, head_dim, window)


def kv_heads_of_rank(kv_heads: int, rank: int, tp_size: int) -> range:
    """With fewer KV heads than ranks, several ranks have each."""
    first = rank * kv_heads // tp_size
    return range(first, first + max(1, kv_heads // tp_size))


def _all_blocks(footprint: Footprint, block_size: int) -> int:
    shared = footprint.shared // block_size
    return shared + footprint.sequences * (blocks_for(footprint.tokens, block_size) - shared)


def _copy_sources(footprint: Footprint) -> int:
    """Forks copy their parent's partial block, which stays held until they have."""
    return 1 if footprint.sequences > 1 else 0
