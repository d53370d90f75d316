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
    Request,
    ScoreRequest,
    TokenColumns,
)

Role = Literal["prefill", "decode"]

CRASHES_TO_ISOLATE = 2
# A trial that loses its link answers for a death this much later, since a freeze shows first as
# a silence. So the worker, if it lives, begins no other trial until that time has passed.
CRASH_ATTRIBUTION_S = 5.0


class Subscribe(Message):
    """Send a snapshot of the cache, and from then on every change."""


class KeepGrammar(Message):
    """The grammar of the requests that name this call, which come without it."""

    call: str
    grammar: str


class ForgetGrammar(Message):
    call: str


class Generate(Message):
    request: Request | BeamRequest | ScoreRequest | EchoRequest
    outputs: dict[int, list[int]]  # the choices that are still open, each with its tokens so far
    prefill_on: Address | None = None
    crash_count: int = 0  # workers that have died under it since it was last cleared
    peer_prefix: PeerPrefix | None = None  # for whichever worker prefills
    seen_tokens: int = 0  # that an earlier request had too, whether or not they are still cached
    lost_a_worker: bool = False  # of a worker, which is known before that worker's death


class Abort(Message):
    request: str
    choice: int | None = None  # None is all of them


class ReleaseIsolation(Message):
    """A request with strikes has passed its trial or finished, so the next trial may begin."""

    request: str


class SetRole(Message):
    """A worker heeds it only from the first of its ingresses by name."""

    role: Role


class PeerLost(Message):
    """News of a death, which comes sooner than the silence would tell."""

    peer: Address


class WorkerLoad(Struct, frozen=True, array_like=True):
    queued_tokens: int = 0  # prompt tokens that this worker has yet to compute
    sequences: int = 0  # choices that it has yet to finish
    draining: bool = False
    queued_pairs: int = 0  # the attention that the queued tokens need
    used_blocks: int = 0  # held or pinned in the target's fullest pool, scaled to its largest
    last_step_s: float = 0.0  # how long its last step took, if it is still stepping
    role: Role | None = None  # once it differs from the first


class CacheEvents(Struct, array_like=True):
    """If a batch is missed, the link says so, and the ingress subscribes afresh."""

    device: dict[PoolId, dict[bytes, bool]]  # whether the pool now has each hash
    host: dict[PoolId, dict[bytes, bool]] = {}
    is_snapshot: bool = False


class Report(Message):
    """All that one step has for one ingress."""

    outputs: list[Output | TokenColumns]
    load: WorkerLoad
    events: CacheEvents | None
    latency: LatencyModel | None = None  # when it has changed

    def each_output(self) -> Iterator[Output]:
        for entry in self.outputs:
            if isinstance(entry, Output):
                yield entry
            else:
                yield from entry.outputs()


class IsolationStarted(Message):
    """A request with strikes is now running."""

    request: str


class Rejected(Message):
    request: str
    reason: str
    status: int = 503


_AboutRequests = KeepGrammar | ForgetGrammar | Generate | Abort | ReleaseIsolation
ToWorker = Subscribe | _AboutRequests | SetRole | PeerLost | ToSender | ToReceiver
ToIngress = Report | IsolationStarted | Rejected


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


class PoolStatus(Struct, frozen=True):
    """The last four add up to `blocks`; a block both held and pinned counts as pinned."""

    model: str
    window: int | None
    blocks: int
    free: int
    cached: int
    held: int
    pinned: int


class WorkerStatus(Struct, frozen=True):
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
    draft_tokens: int
    accepted_draft_tokens: int
    links: list[LinkStats]
    open_transfers: int
    quarantined_transfers: int
    transfers_done: int
    transfers_stopped: int
    ingresses: list[Address]

    @property
    def kv_usage(self) -> float:
        """Of the fullest of the target's pools, since any one can keep a request out."""
        return max((p.held + p.pinned) / p.blocks for p in self.pools if p.model == TARGET)
