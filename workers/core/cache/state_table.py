"""The block table of a model that has recurrent state beside its KV."""

from collections.abc import Iterable
from typing import NamedTuple

from kvtransfer.blocks import blocks_for
from kvtransfer.cache_specs import STATES_PER_SEQUENCE
from kvtransfer.layout import BlockMap, PoolId
from workers.core.cache.block_table import BlockTable
from workers.core.cache.pool import BlockPool
from workers.core.cache.table_storage import TableStorage

NO_STATE = -1  # as a source, the zeros before the first token; as a destination, nowhere


class StateAccess(NamedTuple):
    """The state that a chunk starts from, and where it leaves its states, by position."""

    source: int
    writes: dict[int, int]


class StateBlockTable(BlockTable):
    """Also holds states, each of which is the recurrent layers' memory of a prefix.

    A state cannot be rolled back, so a running sequence has two blocks that only it writes:

    - the *head*, which each chunk advances in place;
    - the *anchor*, an earlier state. It is one that the sequence may have to return to, or else
      that of its last block boundary, which the prefix cache gets when the sequence ends.

    Its other states are *fixed*: written at most once, and released when the sequence has passed
    them. They are the state that it started from, and the checkpoints in its prompt.
    """

    __slots__ = (
        "_anchor",
        "_anchor_position",
        "_cached_tokens",
        "_fixed",
        "_hashes",
        "_head",
        "_states",
    )

    def __init__(
        self, pools: list[BlockPool], states: BlockPool, storage: TableStorage, block_size: int
    ) -> None:
        super().__init__(pools, storage, block_size)
        self._states = states
        self._head = self._anchor = NO_STATE  # until it is to run
        self._anchor_position = 0
        self._fixed: dict[int, int] = {}  # by position
        self._cached_tokens = 0  # no fixed state up to here is this table's to cache
        self._hashes: list[bytes] = []  # those of the last commit
        storage.in_place_until[self.row] = 0

    @property
    def coming_checkpoints(self) -> list[int]:
        return [position for position in self._fixed if position > self._cached_tokens]

    def held_blocks(self, pool: PoolId) -> int:
        if pool != self._states.id:
            return super().held_blocks(pool)
        # Fixed states are all taken at the start, so none of them is still to come.
        own = 0 if self._head == NO_STATE else STATES_PER_SEQUENCE
        return own + pool.spec.fixed_blocks

    def unshared_blocks(self) -> dict[PoolId, int]:
        states = {*self._fixed.values(), self._head, self._anchor} - {NO_STATE}
        return super().unshared_blocks() | {self._states.id: self._states.count_unshared(states)}

    def acquire_prefix(self, hashes: list[bytes], tokens: int) -> None:
        super().acquire_prefix(hashes, tokens)
        if tokens:
            self._start_from(tokens, self._states.by_hash[hashes[tokens // self.block_size - 1]])

    def keep_checkpoints(self, positions: Iterable[int]) -> None:
        for position in positions:
            if position > self.computed and position not in self._fixed:
                self._fixed[position] = self._states.allocate()

    def reserve(self, hashes: list[bytes], tokens: int) -> BlockMap:
        empty = self._reserve_states(hashes, [tokens])
        return super().reserve(hashes, tokens) | empty

    def reserve_handoff(self, hashes: list[bytes], tokens: int, senders_hit: int) -> BlockMap:
        positions = self._states.id.spec.handoff_states(tokens, self.block_size)
        # The sender never has a state from before its own hit.
        empty = self._reserve_states(hashes, [p for p in positions if p >= senders_hit])
        self._allocate_own()  # now, or those admitted meanwhile could take its room
        return super().reserve(hashes, tokens) | empty

    def grow(self, tokens: int) -> bool:
        if self._head != NO_STATE:
            return super().grow(tokens)
        if not (self._states.can_allocate(STATES_PER_SEQUENCE) and super().grow(tokens)):
            return False
        self._allocate_own()
        return True

    def access(self, start: int, end: int, keep: int | None, only_advances: bool) -> StateAccess:
        """Choose the blocks for a chunk that is being launched, which is to leave a state at `end`.

        The state at `keep` must outlive the chunk. A sequence that `only_advances` never has such a
        need, and so its next tokens may advance the head without this call.
        """
        size, source = self.block_size, self._state_at(start)
        if end == start:  # the chunk is all tree
            return StateAccess(source, {})
        if keep is None:  # the anchor is free for the last block boundary before `end`
            boundary = end - end % size
            if start < boundary < end:
                keep = boundary
            elif not start % size:
                keep = start
        writes = {p: block for p, block in self._fixed.items() if start < p <= end}
        if writes:
            self._anchor_position = 0  # or it would be cached, beside a checkpoint that is better
        if keep == start and source == self._head:  # the two change places, which spares a copy
            self._head, self._anchor = self._anchor, self._head
            self._anchor_position = start
        elif keep is not None and keep > start and keep not in writes:
            writes[keep], self._anchor_position = self._anchor, keep
        writes.setdefault(end, self._head)
        self._storage.in_place_until[self.row] = self._in_place_until(end) if only_advances else 0
        self._storage.head_states[self.row] = self._head
        return StateAccess(source, writes)

    def block_map(self, start: int, end: int, handoff_tokens: int) -> BlockMap:
        states = {}
        for position in self._states.id.spec.handoff_states(handoff_tokens, self.block_size):
            index = (position - 1) // self.block_size
            if start <= index < end and (position in self._fixed or position == handoff_tokens):
                states[index] = self._state_at(position)
        return super().block_map(start, end, handoff_tokens) | {self._states.id: states}

    def commit(self, computed: int, hashes: list[bytes]) -> None:
        super().commit(computed, hashes)
        self._hashes = hashes
        for position, block in self._fixed.items():
            if self._cached_tokens < position <= computed:
                self._cache_state(position, block)
        self._cached_tokens = computed

    def slide(self) -> None:
        super().slide()
        if self._fixed:
            computed = self.computed
            self._release_states([self._fixed.pop(p) for p in list(self._fixed) if p < computed])
            self._commit_after_fixed_states()

    def fork(self) -> BlockTable:
        child = StateBlockTable(self._pools, self._states, self._storage, self.block_size)
        child._share_blocks_of(self)
        child.follow_state(self)
        return child

    def follow_state(self, parent: BlockTable) -> None:
        """The parent must leave its present state intact until this table has passed it."""
        assert isinstance(parent, StateBlockTable) and not self._fixed
        self._anchor_position = self._storage.in_place_until[self.row] = 0
        if computed := parent.computed:
            self._start_from(computed, parent._state_at(computed))

    def release(self) -> None:
        blocks = list(self._fixed.values())
        if self._head != NO_STATE:
            self._cache_last_boundary()
            blocks += self._head, self._anchor
        self._release_states(blocks)
        super().release()

    def _state_at(self, position: int) -> int:
        """The block for a position at which a chunk has ended, or that a chunk has kept."""
        if not position:
            return NO_STATE
        if position in self._fixed:
            return self._fixed[position]
        return self._anchor if position == self._anchor_position else self._head

    def _in_place_until(self, position: int) -> int:
        """How far the head may advance from here before a state must go to another block."""
        if not position % self.block_size:
            return 0
        boundary = blocks_for(position, self.block_size) * self.block_size
        return boundary - 1 if boundary in self._fixed else boundary

    def _start_from(self, position: int, block: int) -> None:
        self._states.touch([block])
        self._fixed[position], self._cached_tokens = block, position
        self._commit_after_fixed_states()

    def _reserve_states(self, hashes: list[bytes], positions: list[int]) -> BlockMap:
        """Hold these states, and return the blocks of those that are not cached."""
        size, cached = self.block_size, self._states.by_hash
        for position in positions:
            if not position % size and (block_hash := hashes[position // size - 1]) in cached:
                self._fixed[position] = cached[block_hash]
        self._states.touch(self._fixed.values())  # before allocating, which could evict them
        empty = {}
        for position in positions:
            if position not in self._fixed:
                self._fixed[position] = empty[(position - 1) // size] = self._states.allocate()
        return {self._states.id: empty}

    def _allocate_own(self) -> None:
        self._head, self._anchor = self._states.allocate(), self._states.allocate()
        self._set_end(self._end)

    def _set_end(self, end: int) -> None:
        super()._set_end(end)
        if self._head == NO_STATE:
            self._storage.writable[self.row] = 0  # so that its first chunk calls `grow`

    def _commit_after_fixed_states(self) -> None:
        """Have a step call `commit`, and so `slide`, as soon as it passes one."""
        if self._fixed:
            commit_at = self._storage.commit_at
            commit_at[self.row] = min(commit_at.item(self.row), min(self._fixed) + 1)

    def _cache_last_boundary(self) -> None:
        computed = self.computed
        # Otherwise a step whose result was dropped has moved the head on.
        if computed and computed == self.scheduled and not computed % self.block_size:
            if computed not in self._fixed:
                self._cache_state(computed, self._state_at(computed))
        elif 0 < self._anchor_position <= computed:
            self._cache_state(self._anchor_position, self._anchor)

    def _cache_state(self, position: int, block: int) -> None:
        if not position % self.block_size:
            self._states.cache_block(block, self._hashes[position // self.block_size - 1])

    def _release_states(self, blocks: list[int]) -> None:
        for block in blocks:  # each is reused, or not, by itself
            self._states.note_use([block], self._use)
        self._states.release(blocks)
