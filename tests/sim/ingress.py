"""The shell of an ingress, and clients that check every token as it comes."""

from cluster.ingress.crash_isolation import MAX_CRASH_COUNT
from cluster.ingress.dispatcher import Dispatcher
from cluster.ingress.open_request import Failure
from cluster.routing.router import Router
from cluster.telemetry.stopwatch import Stopwatch
from cluster.telemetry.timeline import Timeline
from tests.sim.guides import TOO_COMPLEX
from tests.sim.model import POISON, SLOW_POISON, expected_samples
from tests.sim.network import Node
from workers.protocol.capacity import TARGET
from workers.protocol.messages import Report, SetRole, ToIngress

RECOVERY_TIMEOUT_S = 300


class Ingress(Node):
    def __init__(self, world, name, host):
        super().__init__(world, name, host, ToIngress)
        self.dispatcher = Dispatcher(Router(world.disaggregate), RECOVERY_TIMEOUT_S, world.targets)
        self.clients = []

    def do(self, method, *arguments):
        getattr(self.dispatcher, method)(*arguments)
        self.send_all(self.dispatcher.outbox.take())

    def on_message(self, peer, message):
        if isinstance(message, Report) and message.suspended:
            role = message.load.role or self.world.nodes[peer].info.role
            self.world.seen[f"migration from {'draining' if message.load.draining else role}"] += 1
        self.later(0, self.do, "on_message", peer, message)

    def on_tick(self):
        self.do("on_tick", self.world.clock.now)

    def flip(self, worker, role):
        """As a planner might, at the worst of times."""
        self.dispatcher.outbox.send(worker.address, SetRole(role))
        self.on_tick()

    def discover(self, worker):
        if worker.alive:
            self.do("add_worker", worker.info)

    def bury(self, worker):
        if worker.address in self.dispatcher.router.workers:
            self.do("remove_worker", worker.address)

    def accept(self, request):
        if self.dispatcher.router.workers_that_fit(
            "decode", request.footprint, request.prompt.adapter
        ):  # or it is a 400 or a 503
            self.clients.append(Client(self, request))


class Client:
    def __init__(self, ingress, request):
        self.request = request
        self._ingress = ingress
        self._world = world = ingress.world
        self._deaths_before = world.deaths.copy()
        choices = range(request.n)
        self.due = dict(enumerate(expected_samples(world.roots[TARGET], request)))
        self._timeline = Timeline(request.id, None, 0, len(request.prompt))
        watch = Stopwatch(self._timeline, ingress.dispatcher.stats, world.clock.now)
        ingress.do("submit", request, self._on_event, watch)
        rng, moment = world.rng, world.rng.random() ** 2 * 4
        if rng.random() < 0.2:
            ingress.later(moment, self._stop, rng.choice([None, *choices]))
        elif rng.random() < 0.1:
            ingress.later(moment, ingress.do, "pause", request.id)
            ingress.later(moment + rng.random() * 3, ingress.do, "resume", request.id)

    def _stop(self, choice):
        self.due = {i: tokens for i, tokens in self.due.items() if choice not in (None, i)}
        self._ingress.do("abort", self.request.id, choice)

    def _on_event(self, event):
        if isinstance(event, Failure):
            self._check_failure(event)
            self.due = {}
            return
        tokens, due = [sample.token for sample in event.samples], self.due[event.choice]
        assert event.samples == due[: len(tokens)], "a token was lost, repeated or changed"
        del due[: len(tokens)]
        assert self._timeline.spans and min(span.seconds for span in self._timeline.spans) >= 0
        assert 0 <= event.cached_tokens < len(self.request.prompt) + self.request.max_tokens
        finish = "stop" if tokens[-1] in self.request.stop_tokens else "length"
        assert event.finish == (None if due else finish)
        if not due:
            del self.due[event.choice]
            self._world.seen[f"finished {type(self.request).__name__}"] += 1
            self._world.seen["finished with an adapter"] += bool(self.request.prompt.adapter)

    def _check_failure(self, failure):
        if failure.status == 400 and self.request.grammar == TOO_COMPLEX:
            self._world.seen["grammar over its budget"] += 1
            return
        assert failure.status == 500, failure
        if POISON in self.request.prompt.tokens or self.request.sampling.seed == SLOW_POISON:
            self._world.seen["poison stopped"] += 1
            return
        deaths = self._world.deaths - self._deaths_before
        is_unlucky = deaths.total() >= MAX_CRASH_COUNT and deaths.total() > deaths["poisoned"]
        assert is_unlucky, "a request failed for what another did"
        self._world.seen["failed by chance"] += 1
