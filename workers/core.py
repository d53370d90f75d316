"""All of a worker's decisions, with no tensor, socket or clock: events in, an outbox out."""

from functools import partial

from kvtransfer.layout import Layout
from kvtransfer.messages import Address, Ask, Cancel, Done, Grant, Offer, Stopped
from kvtransfer.pins import Pins
from kvtransfer.receiver import Receiver
from kvtransfer.sender import Sender
from kvtransfer.transport import Outbox, WriteEnded
from workers.cache.capacity import TARGET, Capacity
from workers.decoding.generation import Generation
from workers.handoff.inbound import Inbound, PeerSource
from workers.handoff.outbound import Outbound
from workers.protocol import (
    Abort,
    Generate,
    Load,
    PeerLost,
    Rejected,
    Subscribe,
    ToWorker,
    WorkerStatus,
)
from workers.reporter import Reporter
from workers.request import Output
from workers.scheduling.scheduler import Scheduler


class WorkerCore:
    def __init__(self, name: str, layout: Layout, capacity: Capacity, memory: bytes) -> None:
        self._outbox = outbox = Outbox()
        self.scheduler = scheduler = Scheduler(capacity)
        self._inbound = Inbound(name, layout, scheduler, Receiver(memory, outbox))
        self._outbound = Outbound(layout, scheduler, Sender(Pins(scheduler.pools), outbox))
        self._reporter = Reporter(scheduler.pools, outbox)
        self._generations: dict[str, Generation] = {}
        self._generated_tokens = 0

    def on_message(self, peer: Address, message: ToWorker) -> None:
        match message:
            case Subscribe():
                self._reporter.subscribe(peer)
            case Generate():
                self._generate(peer, message)
            case Abort():
                self._abort(message)
            case PeerLost():
                self._inbound.receiver.on_sender_lost(message.peer)
                self._outbound.on_receiver_lost(message.peer)
            case Ask() | Grant() | Cancel():
                self._outbound.on_message(peer, message)
            case Offer() | Done() | Stopped():
                self._inbound.receiver.on_message(message)

    def on_write_ended(self, ended: WriteEnded) -> None:
        self._outbound.on_write_ended(ended)

    def take_outbox(self) -> Outbox:
        self._reporter.report(self._load())
        return self._outbox.take()

    def status(self) -> WorkerStatus:
        return WorkerStatus(
            pools=[pool.status() for pool in self.scheduler.pools.values()],
            prefilled_tokens=self.scheduler.prefilled_tokens,
            generated_tokens=self._generated_tokens,
            preemptions=self.scheduler.preemptions,
            kv_bytes_sent=self._outbound.sender.bytes_sent,
            kv_bytes_received=self._inbound.receiver.bytes_received,
        )

    def _generate(self, ingress: Address, message: Generate) -> None:
        request, scheduler = message.request, self.scheduler
        if not scheduler.capacity.fits(request.footprint):
            self._outbox.send(ingress, Rejected(request.id, "it does not fit the KV cache"))
            return
        generation = Generation(scheduler.next_arrival(), request, partial(self._emit, ingress))
        wanted_tokens = len(generation.lead.tokens) - 1
        if message.prefill_on and min(scheduler.hits(generation).values()) < wanted_tokens:
            generation.source = PeerSource(self._inbound, message.prefill_on)
        self._generations[request.id] = generation
        scheduler.add(generation)

    def _abort(self, abort: Abort) -> None:
        if generation := self._generations.get(abort.request):
            for choice in range(generation.request.n) if abort.choice is None else [abort.choice]:
                generation.stop(choice)
            self.scheduler.reap(generation)
            self._forget_if_finished(abort.request)

    def _emit(self, ingress: Address, output: Output) -> None:
        self._generated_tokens += len(output.samples)
        self._reporter.add(ingress, output)
        if output.finish:
            self._forget_if_finished(output.request)

    def _forget_if_finished(self, request_id: str) -> None:
        if not self._generations[request_id].open_choices:
            del self._generations[request_id]

    def _load(self) -> Load:
        waiting = (len(g.lead.tokens) - 1 for g in self.scheduler.waiting if g.source is None)
        leads = (group.lead for group in self.scheduler.running)
        running = (max(0, len(lead.tokens) - 1 - lead.tables[TARGET].computed) for lead in leads)
        sequences = sum(generation.open_choices for generation in self._generations.values())
        return Load(sum(waiting) + sum(running), sequences)
