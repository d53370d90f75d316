"""All of a worker's decisions, with no tensor, socket or clock: events in, an outbox out."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from kvtransfer.clock import Clock
from kvtransfer.layout import Layout
from kvtransfer.messages import (
    Address,
    Cancel,
    Done,
    FetchPrefix,
    Grant,
    Offer,
    Process,
    RequestPrefill,
    Stopped,
)
from kvtransfer.outbox import Outbox
from kvtransfer.pins import Pins
from kvtransfer.receiver import Receiver
from kvtransfer.sender import Sender
from kvtransfer.transport import AgentReplaced, TransportEvent, TransportFailed, WriteEnded
from workers.core.cache.disk_tier import DiskEvent, DiskJobEnded
from workers.core.cache.eviction import EvictionPolicy
from workers.core.cache.lower_tiers import LowerTiers
from workers.core.crash_isolation import CrashIsolation
from workers.core.drafts.selection import draft_scheduler_for
from workers.core.drain import Drain
from workers.core.handoff.cache_fill import CacheFill
from workers.core.handoff.inbound import InboundTransfers
from workers.core.handoff.outbound import OutboundTransfers
from workers.core.handoff.prefetch import Prefetcher
from workers.core.handoff.prefix_server import PrefixServer
from workers.core.handoff.remote_prefill import RemotePrefillSource
from workers.core.latency_meter import LatencyMeter
from workers.core.modes.request_group import NewGuides, RequestContext, RequestGroup
from workers.core.modes.selection import group_for
from workers.core.reporter import Reporter
from workers.core.scheduler.scheduler import Scheduler
from workers.core.scheduler.step import StepResult
from workers.core.suspensions import Suspensions
from workers.protocol.capacity import TARGET, Capacity
from workers.protocol.latency import attention_pairs
from workers.protocol.links import Disconnected
from workers.protocol.messages import (
    Abort,
    CacheFilled,
    ClaimEvacuation,
    Dismiss,
    FillCache,
    FillOutcome,
    ForgetGrammar,
    Generate,
    IsolationStarted,
    KeepGrammar,
    ListSharedPrefixes,
    PeerLost,
    Prefixes,
    Rejected,
    ReleaseIsolation,
    Role,
    SetRole,
    Subscribe,
    Suspend,
    ToWorker,
    WorkerLoad,
    WorkerStatus,
)
from workers.protocol.requests import Output, TokenColumns


class Environment(NamedTuple):
    """What the core needs of the process that it runs in."""

    agent_metadata: bytes
    process: Process
    is_alive_on_this_host: Callable[[Process], bool]
    clock: Clock
    new_guides: NewGuides | None = None  # for requests with a grammar
    new_eviction: Callable[[], EvictionPolicy] | None = None  # in place of the learned policy


class WorkerCore:
    """Joins the scheduler to the protocol. The engine feeds it events, and empties its outbox."""

    def __init__(self, name: str, layout: Layout, capacity: Capacity, env: Environment) -> None:
        self._name = name
        self._outbox = outbox = Outbox()
        self.scheduler = scheduler = Scheduler(
            capacity, env.clock, self._send_tokens, env.new_eviction
        )
        scheduler.drafts = draft_scheduler_for(scheduler)
        self._target_pools = {pool.id: pool for pool in scheduler.caches[TARGET].pools}
        self._draft_pools = [pool for id, pool in scheduler.pools.items() if id.model != TARGET]
        self._block_bytes = layout.block_bytes()
        self._token_bytes = layout.token_bytes()
        tiers = LowerTiers(self._target_pools, capacity, self._pays_to_read)
        self.host_tier, self.disk_tier = tiers.host, tiers.disk
        self._best_prefixes = partial(scheduler.hot_prefixes.best, is_cached=tiers.has_in_memory)
        self._drain = Drain(name, outbox, partial(self._best_prefixes, only_shared=False))
        self._receiver = Receiver(env.agent_metadata, env.is_alive_on_this_host, outbox)
        self._sender = Sender(env.process, Pins(scheduler.pools), outbox, env.clock)
        self._inbound = InboundTransfers(name, layout, scheduler, self._receiver)
        self._prefetcher = Prefetcher(self._inbound, tiers)
        scheduler.tier_source = self._prefetcher if tiers else None
        self._isolation = CrashIsolation(self._start)
        prefix_server = PrefixServer(scheduler, tiers, self._sender)
        self._outbound = OutboundTransfers(
            self._prefetcher, self._sender, prefix_server, self._isolation, self._drain
        )
        self._reporter = Reporter(self._target_pools, tiers.host.pools, tiers.disk, outbox)
        self._suspensions = Suspensions(
            lambda request_id: self._abort(Abort(request_id)), self._reporter.add_suspended
        )
        self._new_guides = env.new_guides
        self._meter = LatencyMeter()
        self._last_step_s = 0.0
        self._role: Role | None = None
        self._groups: dict[str, RequestGroup] = {}
        self._owners: dict[str, Address] = {}
        self._grammars: dict[tuple[Address, str], str] = {}  # by ingress and call
        self._generated_tokens = self._disk_bytes_read = 0
        self._open_choices = 0  # of all the groups

    def on_message(self, peer: Address, message: ToWorker | Disconnected) -> None:
        match message:
            case Subscribe():
                self._reporter.subscribe(peer)
            case KeepGrammar():
                self._grammars[peer, message.grammar_id] = message.grammar
            case ForgetGrammar():
                self._grammars.pop((peer, message.grammar_id), None)
            case Generate():
                self._generate(peer, message)
            case Abort():
                self._abort(message)
            case Suspend():
                self._suspensions.add(peer, message.request, self._groups.get(message.request))
            case FillCache():
                self._fill_cache(peer, message)
            case ListSharedPrefixes():
                prefixes = self._best_prefixes(only_shared=True)
                self._outbox.send(peer, Prefixes(message.subject, prefixes))
            case ClaimEvacuation():
                self._drain.on_claim(peer)
            case Dismiss():
                self._drain.on_dismissed(peer)
            case ReleaseIsolation():
                self._isolation.release(message.request)
                self._forget_if_finished(message.request)
            case SetRole() if peer.name == self._reporter.planner:
                self._role = message.role
            case Disconnected():
                self._lose(peer)
            case PeerLost():
                self._inbound.dead_peers.append(message.peer)
                self._lose(message.peer)
            case RequestPrefill() | FetchPrefix() | Grant() | Cancel():
                self._outbound.on_message(peer, message)
            case Done():
                with self.disk_tier.receiving():
                    self._receiver.on_message(message)
            case Offer() | Stopped():
                self._receiver.on_message(message)

    def on_transport(self, event: TransportEvent) -> None:
        match event:
            case WriteEnded():
                self._outbound.on_write_ended(event)
                if event.bytes_written:
                    self._meter.link.add(event.seconds, 1, event.bytes_written)
            case AgentReplaced():
                self._receiver.on_agent_replaced(event.agent_metadata)
            case TransportFailed():
                self._outbox.fatal = f"the transport failed: {event.reason}"

    def on_step(self, result: StepResult, seconds: float, repeats: int = 1) -> None:
        """Apply a step. In a replay, one may stand for `repeats` steps of `seconds` each."""
        drafts = self.scheduler.drafts.stats
        accepted_before = drafts.accepted_tokens
        work = self.scheduler.apply(result)
        if self.scheduler.drafts.is_active:
            self.scheduler.drafts.on_step(work, seconds)
            self._meter.on_drafting_step(work, drafts.accepted_tokens - accepted_before)
        self._meter.on_step(work, seconds, repeats)
        self._last_step_s = seconds
        if self._suspensions:
            self._suspensions.on_step()

    def on_host_copied(self, seconds: float) -> None:
        copy = self.host_tier.on_copied()
        if not (copy.to_host or copy.is_staged):
            size = sum(self._block_bytes[block.pool] for block in copy.blocks)
            self._meter.restore.add(seconds, 1, size)

    def on_disk(self, event: DiskEvent) -> None:
        self.disk_tier.on_event(event)
        if isinstance(event, DiskJobEnded) and not (event.job.is_write or event.missing):
            size = sum(self._block_bytes[block.pool] for block in event.job.blocks)
            self._meter.disk.add(event.seconds, 1, size)
            self._disk_bytes_read += size

    def on_tick(self, now_s: float) -> None:
        self._meter.on_tick(now_s)
        if self.disk_tier.stored:
            self.disk_tier.on_tick(now_s)
        self._receiver.on_tick(now_s)
        if self._outbound.on_tick(now_s):
            self._receiver.replace_agent()  # nothing less ends a write
        self._isolation.on_tick(now_s)
        # A request that has ended may still have a step in flight, which could yet kill us.
        if self._isolation and not any(group.finished for group in self.scheduler.running):
            self._isolation.start_those_due()

    def drain(self) -> None:
        """Refuse prefills, and have the ingresses send nothing new and migrate what they can."""
        self._drain.has_begun = True
        self.disk_tier.flush()

    @property
    def drained(self) -> bool:
        if not (self._drain.has_begun and self._drain.is_dismissed_by(self._reporter.ingresses)):
            return False
        busy = self._owners or self._outbound.prefills or self._sender.has_pins
        return not (busy or self.disk_tier.has_unwritten)

    @property
    def can_skip_report(self) -> bool:
        """True if the report before a launch can be skipped, since a short step will send one."""
        return self.scheduler.only_decodes and self._outbox.is_empty and not self.host_tier.pools

    def take_outbox(self) -> Outbox:
        for pool in self._draft_pools:
            pool.take_changes()  # no router follows them, and they would pile up
        self._reporter.report(self._load(), self._meter.latency)
        return self._outbox.take()

    def status(self) -> WorkerStatus:
        """The worker's counters, with the load of the last outbox."""
        drafts = self.scheduler.drafts.stats
        return WorkerStatus(
            pools=[pool.status() for pool in self.scheduler.pools.values()],
            queued_tokens=self._reporter.load.queued_tokens,
            sequences=self._reporter.load.sequences,
            prefilled_tokens=self.scheduler.prefilled_tokens,
            generated_tokens=self._generated_tokens + self.scheduler.streamed_tokens,
            preemptions=self.scheduler.preemptions,
            kv_bytes_sent=self._sender.bytes_sent,
            kv_bytes_received=self._receiver.bytes_received,
            host_pools=[pool.status() for pool in self.host_tier.pools.values()],
            latency=self._meter.latency,
            drafts=drafts.drafts,
            draft_tokens=drafts.draft_tokens,
            accepted_draft_tokens=drafts.accepted_tokens,
            accepted_by_position=drafts.accepted_by_position,
            links=list(self._sender.links.values()),
            open_transfers=self._sender.open_transfers,
            quarantined_transfers=self._receiver.quarantined,
            transfers_done=self._sender.transfers_done,
            transfers_stopped=self._sender.transfers_stopped,
            ingresses=self._reporter.ingresses,
            disk_blocks=sum(map(len, self.disk_tier.stored.values())),
            disk_bytes_read=self._disk_bytes_read,
        )

    def _generate(self, ingress: Address, message: Generate) -> None:
        request = message.request
        if request.grammar_id:
            if not (grammar := self._grammars.get((ingress, request.grammar_id))):
                return  # it went with a broken link, for which the ingress ends this attempt too
            message = replace(message, request=replace(request, grammar=grammar))
        if not self.scheduler.capacity.has_adapter(request.prompt.adapter):
            reason = "the worker has no adapter with the same contents"
            self._outbox.send(ingress, Rejected(request.id, reason))
        elif self.scheduler.capacity.fits(request.footprint):
            self._owners[request.id] = ingress
            self._isolation.admit(ingress, message)
            if self._isolation.is_isolating:
                self._outbound.stop_after_loss()
        else:
            self._outbox.send(ingress, Rejected(request.id, "it does not fit the KV cache"))

    def _start(self, ingress: Address, message: Generate) -> None:
        request, scheduler = message.request, self.scheduler
        group = self._new_group(ingress, message)
        group.seen_tokens = message.seen_tokens
        wanted_tokens = len(group.lead.tokens) - 1
        if message.prefill_on and scheduler.admission.hit(group) < wanted_tokens:
            # A crash may be reported while the prompt is out, too late to recall it.
            lost_a_worker = message.lost_a_worker
            group.source = RemotePrefillSource(
                self._inbound, message.prefill_on, message.peer_prefix, lost_a_worker
            )
        else:
            group.source = self._prefetcher.source_for(group, message.peer_prefix)
        self._groups[request.id] = group
        self._open_choices += len(group.open_choices)
        scheduler.add(group)
        if message.crash_count:
            self._outbox.send(ingress, IsolationStarted(request.id))

    def _new_group(self, ingress: Address, message: Generate) -> RequestGroup:
        request, number = message.request, self._reporter.number_of(ingress)
        is_resumed = request.DECODES and any(message.outputs.values())
        context = RequestContext(
            self.scheduler.next_queue_position(request.priority, request.tenant, is_resumed),
            message.outputs,
            number,
            emit=partial(self._emit, number, request.DECODES),
            reject=lambda reason: self._outbox.send(ingress, Rejected(request.id, reason, 400)),
            new_guides=self._new_guides,
            worker=self._name,
            notify=partial(self._reporter.add_prefill, number),
        )
        return group_for(request, context)

    def _abort(self, abort: Abort) -> None:
        self._isolation.on_stopped(abort.request, abort.choice)
        if group := self._groups.get(abort.request):
            for choice in range(group.request.n) if abort.choice is None else [abort.choice]:
                if choice in group.open_choices:
                    self._open_choices -= 1
                group.stop(choice)
            self.scheduler.reap(group)
        self._forget_if_finished(abort.request)

    def _fill_cache(self, ingress: Address, order: FillCache) -> None:
        def answer(outcome: FillOutcome) -> None:
            if ingress in self._reporter.ingresses:
                self._outbox.send(ingress, CacheFilled(order.fill, outcome))

        CacheFill(self._inbound, order, answer).start()

    def _pays_to_read(self, start: int, end: int) -> bool:
        tokens, pools = end - start, self._target_pools
        size = sum(self._token_bytes[id] * id.spec.handoff_tokens(tokens) for id in pools)
        steps = -(-tokens // self.scheduler.capacity.batch_tokens[TARGET])
        return self._meter.pays_to_read(size, steps, tokens, attention_pairs(start, end))

    def _lose(self, peer: Address) -> None:
        """End everything that the peer owned here, without its help."""
        self._isolation.on_ingress_lost(peer)
        self._suspensions.on_ingress_lost(peer)
        self._drain.on_ingress_lost(peer)
        for request_id in [id for id, owner in self._owners.items() if owner == peer]:
            self._abort(Abort(request_id))
        self._grammars = {key: text for key, text in self._grammars.items() if key[0] != peer}
        self._reporter.unsubscribe(peer)
        self._receiver.on_sender_lost(peer)
        self._outbound.on_receiver_lost(peer)

    def _send_tokens(self, ingress: int, tokens: TokenColumns) -> None:
        self._reporter.add(ingress, tokens)

    def _emit(self, ingress: int, is_text: bool, output: Output) -> None:
        if is_text:
            self._generated_tokens += len(output.samples)
        output.start = self._groups[output.request].take_prefill_stats(self.scheduler.clock())
        self._reporter.add(ingress, output)
        if output.finish:
            self._open_choices -= 1
            self._forget_if_finished(output.request)

    def _forget_if_finished(self, request_id: str) -> None:
        group = self._groups.get(request_id)
        if group and group.open_choices:
            return
        self._groups.pop(request_id, None)
        if request_id not in self._isolation:  # its isolation must still end if its ingress is lost
            self._owners.pop(request_id, None)

    def _load(self) -> WorkerLoad:
        backlog, pools = self.scheduler.backlog(), self._target_pools.values()
        largest = max(pool.blocks for pool in pools)
        adapters, swaps = self.scheduler.adapters, self.scheduler.capacity.swaps_adapters
        return WorkerLoad(
            queued_tokens=backlog.tokens,
            queued_pairs=backlog.pairs,
            sequences=self._open_choices,
            used_blocks=max(largest - largest * pool.available // pool.blocks for pool in pools),
            last_step_s=self._last_step_s if self.scheduler.running else 0.0,
            draining=self._drain.has_begun,
            role=self._role,
            loaded_adapters=adapters.loaded if swaps else (),
            used_adapters=adapters.in_use if swaps else (),
        )
