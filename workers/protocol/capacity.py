"""How much a worker can hold and do at once. The ingress refuses by the same rule as the worker."""

from typing import Literal

from msgspec import Struct

from kvtransfer.blocks import Footprint
from kvtransfer.cache_specs import STATES_PER_SEQUENCE
from kvtransfer.layout import PoolId

TARGET, DRAFT = "target", "draft"
DraftMethod = Literal["ngram", "model", "eagle3", "mtp", "medusa", "redrafter"]
ADAPTIVE_ROWS_FACTOR = 4
DISK_BATCH_BYTES = 128 << 20  # that one read or write of the disk tier moves, over all pools


class SpeculativeConfig(Struct, frozen=True):
    """The kind of drafts that a worker makes, and their limits."""

    proposer: DraftMethod
    tokens: int  # the most drafts that one sequence has in a step
    depth: int  # the most of those that lie on one path
    rows: int  # tokens in a step, drafts included, that cost little more than one
    context_tokens: int
    slots: int  # the device keeps a drafter's state for this many, so later slots draft nothing
    # Whether the device can accept drafts by itself, so that the next step need not wait for them.
    overlaps: bool = False
    branches: int = 1  # the most children of a node
    is_adaptive: bool = False  # whether a step gets only the drafts that pay
    searches: bool = False  # whether the host steers the drafter, in a step of its own

    @property
    def most_rows(self) -> int:
        """A step gets no drafts beyond this many tokens."""
        return self.rows * ADAPTIVE_ROWS_FACTOR if self.is_adaptive else self.rows

    @property
    def most_search_states(self) -> int:
        """That one search gives its nodes, over all its passes."""
        return self.most_rows * self.branches if self.searches else 0


class Capacity(Struct, frozen=True):
    """A worker's pools, and the limits of one step."""

    block_size: int
    blocks: dict[PoolId, int]
    batch_tokens: dict[str, int]  # tokens per step, for each model
    sequences: int  # no group is admitted while this many sequences run
    host_blocks: int = 0  # in host memory, for each of the target's pools of KV
    speculation: SpeculativeConfig | None = None
    host_states: int = 0  # the same for its pool of states
    adapters: tuple[str, ...] = ()  # the digests of its LoRA adapters
    adapter_slots: int = 0  # how many of them the device holds at once, starting with the first
    adapter_bytes: int = 0  # that each rank copies to swap one in
    disk_batch_blocks: dict[PoolId, int] = {}  # that one read or write moves; empty with no disk

    @property
    def swaps_adapters(self) -> bool:
        return len(self.adapters) > self.adapter_slots

    def has_adapter(self, adapter: str) -> bool:
        return not adapter or adapter in self.adapters

    @property
    def sequences_per_step(self) -> int:
        return min(self.sequences, self.batch_tokens[TARGET])

    @property
    def most_running(self) -> int:
        """The most sequences that can run at once, however short. States may set that limit."""
        for pool, blocks in self.blocks.items():
            if pool.spec.holds_states:
                return min(self.sequences, (blocks - pool.spec.fixed_blocks) // STATES_PER_SEQUENCE)
        return self.sequences

    def host_blocks_of(self, pool: PoolId) -> int:
        return self.host_states if pool.spec.holds_states else self.host_blocks

    def peak_blocks(self, footprint: Footprint, pool: PoolId) -> int:
        return pool.spec.peak_blocks(footprint, self.block_size, self.batch_tokens[pool.model])

    def fits(self, footprint: Footprint) -> bool:
        """Whether a request could run with the worker to itself. It needs no drafts."""
        return all(
            self.peak_blocks(footprint, pool) <= blocks
            for pool, blocks in self.blocks.items()
            if pool.model == TARGET
        )
