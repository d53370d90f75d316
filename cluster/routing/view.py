"""One worker's load as the router sees it: its reports, and our placements since."""

from collections import Counter
from math import inf

from cluster.routing.profiles import Profile
from workers.protocol.capacity import TARGET
from workers.protocol.latency import LatencyModel
from workers.protocol.messages import Role, WorkerInfo, WorkerLoad

LOOKAHEAD_TOKENS = 64  # a worker whose streams cannot each grow by this many is about to preempt
SPARE_BLOCKS = 0.1  # the part of its blocks that a worker must keep free to be offered a stream


class WorkerView:
    """The router's view of one worker.

    The figures that each decision reads are plain attributes, kept up to date on each change.
    """

    profile: Profile

    def __init__(self, info: WorkerInfo, index_id: int) -> None:
        self.info = info
        self.address = info.address
        self.index_id = index_id
        sizes = [n for pool, n in info.capacity.blocks.items() if pool.model == TARGET]
        self.blocks = max(sizes)  # a window's pool is smaller, and a request takes less of it
        self.tokens_that_fit = min(sizes) * info.capacity.block_size
        self.connected = False
        self.leaves_by_s = inf  # if it drains: when to stop waiting for room or copies elsewhere
        self.is_retired = False  # it has drained so far that no request is sent to its cache
        self.reported = WorkerLoad()
        self.latency = LatencyModel()
        self.recent_work_s = 0.0
        self.awaiting_kv = 0  # our sequences that wait for a remote prefill, so cannot be stalled
        # Our own placements count at once, so that a burst spreads before any report of it.
        self._prefills: dict[object, float] = {}
        self._prefills_s = 0.0
        self._head_started_s = 0.0
        self._own_sequences = self._own_blocks = 0
        self._own_adapters = Counter[str]()
        # What the last report showed beyond our own placements.
        self._others_queued_s, self._others_sequences = 0.0, 0
        self._refresh()

    def queued_s(self, now_s: float) -> float:
        """Return the predicted wait until the worker's queued prefills are done."""
        left_s = self._busy_until_s - now_s
        return left_s if left_s > self._least_queued_s else self._least_queued_s

    @property
    def is_short_of_blocks(self) -> bool:
        load = self.reported
        return load.sequences > 1 and self.blocks - load.used_blocks < self._growth_blocks()

    def has_spare_room(self, blocks: int) -> bool:
        """Whether it could take a stream of this size, and be far from short of blocks itself."""
        spare = max(2 * self._growth_blocks(), SPARE_BLOCKS * self.blocks)
        return self.free_blocks - blocks >= spare and self.sequences < self.profile.sequences

    def on_load(self, load: WorkerLoad) -> None:
        self.reported = load
        queued_s = 0.0
        if load.queued_tokens:
            queued_s = self.profile.prefill_s(load.queued_tokens, load.queued_pairs)
        self._others_queued_s = max(0.0, queued_s - self._prefills_s)
        self._others_sequences = max(0, load.sequences - self._own_sequences)
        self._refresh()

    def set_connected(self, connected: bool) -> None:
        self.connected, self.is_retired = connected, False
        self._refresh()

    def add_prefill(self, key: object, seconds: float, now_s: float) -> None:
        if not self._prefills:
            self._head_started_s = now_s
        self._prefills[key] = seconds
        self._prefills_s += seconds
        self.recent_work_s += seconds
        self._refresh()

    def end_prefill(self, key: object, now_s: float) -> None:
        if key is next(iter(self._prefills)):
            self._head_started_s = now_s
        seconds = self._prefills.pop(key)
        self._prefills_s = self._prefills_s - seconds if self._prefills else 0.0
        self._refresh()

    def add_streams(self, sequences: int, blocks: int) -> None:
        """Count sequences placed here, and blocks that they do not hold yet. Negatives undo it."""
        self._own_sequences += sequences
        self._own_blocks += blocks
        self._refresh()

    def add_adapter(self, adapter: str, requests: int) -> None:
        """Count requests placed here that need an adapter. Negatives undo it."""
        if adapter:
            self._own_adapters[adapter] += requests
            if not self._own_adapters[adapter]:
                del self._own_adapters[adapter]

    def has_loaded(self, adapter: str) -> bool:
        """Whether a slot holds the adapter, or will for a request that was placed here."""
        return adapter in self.reported.loaded_adapters or adapter in self._own_adapters

    def missing_adapter_slots(self, adapter: str) -> int:
        """How many more slots it would need to run this adapter beside those that it must."""
        wanted = {adapter, *self.reported.used_adapters, *self._own_adapters}
        return max(0, len(wanted) - self.info.capacity.adapter_slots)

    def _growth_blocks(self) -> float:
        return self.sequences * LOOKAHEAD_TOKENS / self.info.capacity.block_size

    def _refresh(self) -> None:
        self.role: Role = self.reported.role or self.info.role
        self.ready = self.connected and not self.reported.draining
        self.sequences = self._others_sequences + self._own_sequences
        self.free_blocks = self.blocks - self.reported.used_blocks - self._own_blocks
        # The first prefill is taken to be under way, and the rest to wait until it is seen to end.
        self.backlog_s = queued_s = self._others_queued_s + self._prefills_s
        self._least_queued_s = queued_s - next(iter(self._prefills.values()), 0.0)
        self._busy_until_s = self._head_started_s + queued_s
