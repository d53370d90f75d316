"""Moves workers between prefill and decode as the load turns, with no socket or clock.

It sums the work of each kind that the workers report, wherever that runs. A move leaves those sums
much as they were, so it does not become the reason for its own undoing.

A role is not kept through a death: the replacement starts in its deployment's role.
"""

from math import exp, inf
from typing import NamedTuple

from cluster.routing.router import Router
from cluster.routing.view import WorkerView
from kvtransfer.messages import Address
from workers.protocol.latency import predict_s
from workers.protocol.messages import Role

SMOOTHING_S = 5.0
FULL_KV_USAGE = 0.9  # of a worker's blocks; beyond this, requests wait for room
MIN_PRESSURE = 0.6  # a role under less pressure than this asks for no help
MIN_GAIN = 1.25  # a role's pressure must be this many times what the other's would become
EVIDENCE_NEEDED_S = 2.0  # how long the clearest imbalance must last before a move
MAX_DOUBLINGS = 6  # each reversal of a move doubles that time, up to this often
REVERSAL_DECAY_S = 300.0
RESEND_S = 1.0
GIVE_UP_S = 10.0
FIRST_DECODER_S = 10.0  # a cluster that is starting has not lost its decode workers


class Targets(NamedTuple):
    """The latency targets: time to first token, and mean time between tokens."""

    ttft_s: float
    tbt_s: float


class Demand(NamedTuple):
    """The load on a cluster by kind, each as the number of workers that it would fill."""

    prefill: float = 0.0  # time spent on prompts
    backlog: float = 0.0  # to clear the queued prompts within the target
    decode: float = 0.0  # time spent on streams, beyond the fixed cost of the steps
    occupancy: float = 0.0  # blocks or slots in the batch, whichever is scarcer


class _RoleChange(NamedTuple):
    """A new role that was sent to a worker, with the first and the latest time of sending."""

    role: Role
    first_s: float
    sent_s: float


class Planner:
    """Decides from the workers' reports which of them should change role."""

    def __init__(self, router: Router, targets: Targets) -> None:
        self.demand = Demand()
        self._router = router
        self.targets = targets
        self._now_s: float | None = None
        self._roles: dict[Address, Role] = {}  # of the ready workers, as last reported
        self._unconfirmed: dict[Address, _RoleChange] = {}  # until a report shows the new role
        self._evidence_s: dict[Role, float] = {"prefill": 0.0, "decode": 0.0}
        self._last_role_grown: Role | None = None
        self._reversals = 0.0
        self._decoder_due_s = inf

    def on_tick(self, now_s: float) -> list[tuple[WorkerView, Role]]:
        """Return the role changes to send. One that no report confirms is returned again."""
        elapsed_s = 0.0 if self._now_s is None else now_s - self._now_s
        self._now_s = now_s
        workers = {address: w for address, w in self._router.workers.items() if w.ready}
        self._track_roles(workers, now_s)
        if not workers:
            return []
        ready = list(workers.values())
        self._measure(ready, elapsed_s)
        changes = self._ensure_a_decoder(ready, now_s) or self._rebalance(ready, elapsed_s)
        for worker, role in changes:
            self._unconfirmed[worker.address] = _RoleChange(role, now_s, -inf)
        due = {
            address: change
            for address, change in self._unconfirmed.items()
            if now_s - change.sent_s >= RESEND_S
        }
        for address, change in due.items():
            self._unconfirmed[address] = change._replace(sent_s=now_s)
        return [(workers[address], change.role) for address, change in due.items()]

    def _track_roles(self, workers: dict[Address, WorkerView], now_s: float) -> None:
        """Take in the reported roles, and drop the changes that are confirmed or stale.

        A move counts when it is reported, so another planner's counts as much as our own.
        """
        roles = {address: worker.role for address, worker in workers.items()}
        if roles != self._roles:
            self._evidence_s = dict.fromkeys(self._evidence_s, 0.0)
        for address, role in roles.items():
            if self._roles.get(address, role) != role:
                if self._last_role_grown not in (None, role):
                    self._reversals = min(MAX_DOUBLINGS, self._reversals + 1)
                self._last_role_grown = role
        self._roles = roles
        self._unconfirmed = {
            address: change
            for address, change in self._unconfirmed.items()
            if roles.get(address, change.role) != change.role and now_s - change.first_s < GIVE_UP_S
        }

    def _measure(self, workers: list[WorkerView], elapsed_s: float) -> None:
        """Update the moving average of the demand."""
        ttft_s = self.targets.ttft_s
        # Sequences that wait for their prefill are counted too, and are no load on decode.
        waits_s = [_queued_s(worker) for worker in workers if worker.role == "prefill"]
        count_sequences = min(waits_s, default=0.0) < ttft_s / 2
        each = [_demand_on(worker, ttft_s, count_sequences) for worker in workers]
        weight = 1 - exp(-elapsed_s / SMOOTHING_S)
        totals = [sum(column) for column in zip(*each, strict=True)]
        pairs = zip(self.demand, totals, strict=True)
        self.demand = Demand(*(old + weight * (new - old) for old, new in pairs))
        self._reversals *= exp(-elapsed_s / REVERSAL_DECAY_S)

    def _ensure_a_decoder(
        self, workers: list[WorkerView], now_s: float
    ) -> list[tuple[WorkerView, Role]]:
        """Return a change to decode, if the pending changes would leave no decode worker."""
        decoders = [worker for worker in workers if worker.role == "decode"]
        grace_s = 0.0 if decoders else FIRST_DECODER_S
        self._decoder_due_s = min(self._decoder_due_s, now_s + grace_s)
        is_promised = any(change.role == "decode" for change in self._unconfirmed.values())
        is_staying = any(worker.address not in self._unconfirmed for worker in decoders)
        if is_promised or is_staying or now_s < self._decoder_due_s:
            return []
        return [(min(decoders or workers, key=_name), "decode")]  # as any other planner would

    def _rebalance(
        self, workers: list[WorkerView], elapsed_s: float
    ) -> list[tuple[WorkerView, Role]]:
        """Return the changes that relieve a role whose pressure has lasted long enough."""
        prefillers = [worker for worker in workers if worker.role == "prefill"]
        decoders = [worker for worker in workers if worker.role == "decode"]
        if self._unconfirmed or not decoders:
            return []
        # No planner takes the first by name, so two of them cannot take the last two.
        spare = sorted(decoders, key=_name)[1:]
        pressures = _Pressures(self.demand, self.targets, decoders, len(workers))
        donors: dict[Role, list[WorkerView]] = {"prefill": spare, "decode": prefillers}
        for role, candidates in donors.items():
            gain = pressures.gain(role, len(prefillers)) if candidates else 0.0
            rate = max(-1.0, min(1.0, gain / MIN_GAIN - 1))
            # A long gap between ticks is no evidence.
            self._evidence_s[role] = max(0.0, self._evidence_s[role] + rate * min(elapsed_s, 1.0))
            doublings = 0 if self._last_role_grown in (None, role) else 1 + self._reversals
            if rate > 0 and self._evidence_s[role] >= EVIDENCE_NEEDED_S * 2**doublings:
                self._evidence_s[role] = 0.0
                step = 1 if role == "prefill" else -1
                moves = 1
                while (
                    moves < len(candidates)
                    and pressures.gain(role, len(prefillers) + step * moves) > MIN_GAIN
                ):
                    moves += 1
                candidates.sort(key=lambda w: (w.reported.sequences, _queued_s(w), _name(w)))
                # Half of the way, since the sums are estimates.
                return [(worker, role) for worker in candidates[: (moves + 1) // 2]]
        return []


class _Pressures:
    """Computes each role's pressure: the workers that it needs over those that it would have.

    At a pressure of 1, a role just meets its target.
    """

    def __init__(
        self, demand: Demand, targets: Targets, decoders: list[WorkerView], workers: int
    ) -> None:
        self._demand = demand
        self._workers = workers
        fixed_s = sum(worker.profile.latency.decode[0] for worker in decoders) / len(decoders)
        # A step takes its fixed cost over the share of time that other work leaves.
        self._usable = max(0.1, 1 - fixed_s / targets.tbt_s)
        self._idle = max(0.05, 1 - demand.decode / len(decoders))

    def gain(self, role: Role, prefillers: int) -> float:
        """Return the pressure on `role`, over that on the other if it gave up a worker."""
        if role == "prefill":
            pressure, left = self._on_prefill(prefillers), self._on_decode(prefillers + 1)
        else:
            pressure, left = self._on_decode(prefillers), self._on_prefill(prefillers - 1)
        # If both targets would be missed, a move only changes which requests miss them.
        return pressure / max(left, 1e-9) if pressure > MIN_PRESSURE and left < 1 else 0.0

    def _on_prefill(self, prefillers: int) -> float:
        # With none, the decode workers can fit in a little.
        return (self._demand.prefill + self._demand.backlog) / max(prefillers, 0.5)

    def _on_decode(self, prefillers: int) -> float:
        demand, decoders = self._demand, self._workers - prefillers
        busy = (demand.decode + (0.0 if prefillers else demand.prefill)) / decoders
        # Slower steps keep each stream, and its blocks, for longer.
        occupancy = (
            demand.occupancy / decoders * self._idle / max(0.05, 1 - demand.decode / decoders)
        )
        return max(busy / self._usable, occupancy)


def _demand_on(worker: WorkerView, ttft_s: float, count_sequences: bool) -> Demand:
    load, profile = worker.reported, worker.profile
    occupancy = 0.0
    if load.sequences:
        batch_usage = load.sequences / profile.sequences if count_sequences else 0.0
        occupancy = max(load.used_blocks / worker.blocks / FULL_KV_USAGE, min(2.0, batch_usage))
    # In a worker that is full of streams, prompts wait for room and not for time.
    tokens = load.queued_tokens if occupancy < 1 else 0
    share = min(1.0, profile.batch_tokens / tokens) if tokens else 0.0
    prompts_s = predict_s(profile.latency.prefill, 0, tokens * share, load.queued_pairs * share)
    fixed_s = profile.latency.decode[0] if load.sequences else profile.latency.prefill[0]
    step_s = max(load.last_step_s if load.sequences else 0.0, fixed_s + prompts_s, 1e-9)
    backlog = min(1.0, _queued_s(worker) / ttft_s) if tokens else 0.0
    streams_s = step_s - fixed_s - prompts_s if load.sequences else 0.0
    return Demand(prompts_s / step_s, backlog, streams_s / step_s, occupancy)


def _queued_s(worker: WorkerView) -> float:
    return worker.profile.prefill_s(worker.reported.queued_tokens, worker.reported.queued_pairs)


def _name(worker: WorkerView) -> str:
    return worker.address.name
