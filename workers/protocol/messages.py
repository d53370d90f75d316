"""What an ingress and a worker tell each other."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from kvtransfer.layout import PoolId
from kvtransfer.messages import Address, Message, PeerPrefix, ToReceiver, ToSender
from kvtransfer.sender import LinkStats
from workers.protocol.capacity import TARGET, Capacity
from workers.protocol.latency import LatencyModel
from workers.protocol.requests import (
    BeamRequest,
    EchoRequest,
    Output,
    PrefillNotice,
    Request,
    ScoreRequest,
    TokenColumns,
)

Role = Literal["prefill", "decode"]

CRASHES_TO_ISOLATE = 2
# An isolated request is blamed for a death up to this long after its link broke, since a freeze
# shows first as a silence. So the worker, if it lives, isolates no other until that has passed.
CRASH_ATTRIBUTION_S = 5.0


class Subscribe(Message):
    """Send a snapshot of the cache, and from then on every change."""


class KeepGrammar(Message):
    """The grammar of the requests that have this id, which come without it."""

    grammar_id: str
    grammar: str


class ForgetGrammar(Message):
    """No more requests with this grammar id will come."""

    grammar_id: str


class Generate(Message):
    """Start a request on this worker, or go on with it from the tokens that it already has."""

    request: Request | BeamRequest | ScoreRequest | EchoRequest
    outputs: dict[int, list[int]]  # the choices that are still open, each with its tokens so far
    prefill_on: Address | None = None
    crash_count: int = 0  # workers that have died under it since it was last cleared
    peer_prefix: PeerPrefix | None = None  # for whichever worker prefills
    seen_tokens: int = 0  # that an earlier request had too, whether or not they are still cached
    lost_a_worker: bool = False  # an earlier attempt lost its worker, which may not be known dead


class Abort(Message):
    """Stop a request, or one of its choices."""

    request: str
    choice: int | None = None  # None is all of them


class Suspend(Message):
    """Stop a stream that is migrating, after the step under way, and say so in a report."""

    request: str


class FillCache(Message):
    """Copy as much of a prefix as its holder has into this worker's cache."""

    fill: int
    holder: Address
    hashes: bytes  # joined
    purpose: Literal["migration", "warming"]
    uses: int = 0


class ListSharedPrefixes(Message):
    """Asks for a worker's most valuable shared prefixes, to warm the cache of a new worker."""

    subject: str  # the new worker's name


class ClaimEvacuation(Message):
    """Volunteers this ingress to copy a draining worker's prefixes to its peers.

    The first to claim gets the list. The others get an empty one once that ingress is done.
    """


class Dismiss(Message):
    """Tells a draining worker that this ingress needs nothing more from its cache."""


class ReleaseIsolation(Message):
    """A request with a crash count has made progress or ended, so the next such one may start."""

    request: str


class SetRole(Message):
    """Changes a worker's role. It counts only from the first of the worker's ingresses by name."""

    role: Role


class PeerLost(Message):
    """Says that a peer has died, sooner than its silence would show."""

    peer: Address


class WorkerLoad(Struct, frozen=True, array_like=True):
    """How busy a worker is, for the router."""

    queued_tokens: int = 0  # prompt tokens that this worker has yet to compute
    sequences: int = 0  # choices that it has yet to finish
    draining: bool = False
    queued_pairs: int = 0  # the attention that the queued tokens need
    used_blocks: int = 0  # held or pinned in the target's fullest pool, scaled to its largest
    last_step_s: float = 0.0  # how long its last step took, if it is still stepping
    role: Role | None = None  # once it differs from the first
    # Only from a worker that swaps adapters: those in its slots, and those that must stay there.
    loaded_adapters: tuple[str, ...] = ()
    used_adapters: tuple[str, ...] = ()


class CacheEvents(Struct, array_like=True):
    """Changes to a worker's prefix cache. An ingress that misses some subscribes afresh."""

    device: dict[PoolId, dict[bytes, bool]]  # whether the pool now has each hash
    host: dict[PoolId, dict[bytes, bool]] = {}
    is_snapshot: bool = False
    disk: dict[PoolId, dict[bytes, bool]] = {}


class Report(Message):
    """All that one step has for one ingress."""

    outputs: list[Output | TokenColumns]
    load: WorkerLoad
    events: CacheEvents | None
    latency: LatencyModel | None = None  # when it has changed
    prefills: list[PrefillNotice] = []  # which come before the outputs of their requests
    suspended: list[str] = []  # requests whose last outputs here these are

    def each_output(self) -> Iterator[Output]:
        for entry in self.outputs:
            if isinstance(entry, Output):
                yield entry
            else:
                yield from entry.outputs()


class IsolationStarted(Message):
    """A request with a crash count has started to run."""

    request: str


class Rejected(Message):
    """The worker has failed a request, with this HTTP status."""

    request: str
    reason: str
    status: int = 503


FillOutcome = Literal["done", "no room", "failed"]


class CacheFilled(Message):
    """Answers a `FillCache`."""

    fill: int
    outcome: FillOutcome


class HotPrefix(Struct, frozen=True, array_like=True):
    """A prefix that a worker has served, with how often it was hit and what it is worth now."""

    hashes: bytes  # joined
    uses: int
    value: float


class Prefixes(Message):
    """Answers a `ListSharedPrefixes` or a `ClaimEvacuation`."""

    subject: str  # the name of the worker that is new, or that is leaving
    prefixes: list[HotPrefix]


_AboutRequests = KeepGrammar | ForgetGrammar | Generate | Abort | Suspend | ReleaseIsolation
_AboutTheCache = Subscribe | FillCache | ListSharedPrefixes | ClaimEvacuation | Dismiss
ToWorker = _AboutRequests | _AboutTheCache | SetRole | PeerLost | ToSender | ToReceiver
ToIngress = Report | IsolationStarted | Rejected | CacheFilled | Prefixes


class ModelLimits(Struct, frozen=True):
    """What the ingress must know of the model in order to validate a request."""

    vocab_size: int
    context_tokens: int
    eos_tokens: frozenset[int]


class WorkerInfo(Struct, frozen=True):
    """What does not change while a worker lives."""

    address: Address
    role: Role  # the first
    node: str
    pid: int
    device: str
    dtype: str
    kernels: str
    transport: str
    capacity: Capacity
    limits: ModelLimits
    token_bytes: dict[PoolId, int]
    followers: tuple[int, ...] = ()  # the pids of its other ranks
    drain_timeout_s: float = 30.0


class PoolStatus(Struct, frozen=True, omit_defaults=True):
    """One pool's blocks, by state. A block that is both held and pinned counts as pinned."""

    model: str
    window: int | None
    blocks: int
    free: int
    cached: int
    held: int
    pinned: int
    recurrent: bool = False  # each block is a whole recurrent state


class WorkerStatus(Struct, frozen=True):
    """A worker's counters, for `/status` and `/metrics`."""

    pools: list[PoolStatus]
    queued_tokens: int
    sequences: int
    prefilled_tokens: int
    generated_tokens: int
    preemptions: int
    kv_bytes_sent: int
    kv_bytes_received: int
    host_pools: list[PoolStatus]
    latency: LatencyModel
    drafts: int
    draft_tokens: int
    accepted_draft_tokens: int
    accepted_by_position: list[int]  # empty if it has no proposer
    links: list[LinkStats]
    open_transfers: int
    quarantined_transfers: int
    transfers_done: int
    transfers_stopped: int
    ingresses: list[Address]
    disk_blocks: int = 0  # that it could read, whoever wrote them
    disk_bytes_read: int = 0

    @property
    def kv_usage(self) -> float:
        """The part in use of the target's fullest pool, since any one can keep a request out."""
        return max((p.held + p.pinned) / p.blocks for p in self.pools if p.model == TARGET)
