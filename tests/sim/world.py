"""One run: draw a cluster, its traffic and its faults from a seed, then heal it and check it."""

import random
from collections import Counter

from msgspec.structs import asdict, replace

from cluster.ingress.crash_isolation import MAX_DEATHS
from cluster.ingress.planner import Targets
from kvtransfer.cache_specs import LatentAttentionSpec, RecurrentStateSpec, attention_spec
from kvtransfer.layout import Layout, PoolId
from kvtransfer.prompt import Prompt
from kvtransfer.tenant import Tenant
from tests.sim.clock import Clock
from tests.sim.disk import Disk
from tests.sim.guides import TOO_COMPLEX
from tests.sim.ingress import Ingress
from tests.sim.model import ADAPTERS, POISON, SALTS, SLOW_POISON, VOCAB_SIZE, Prefix
from tests.sim.worker import Worker
from workers.protocol.capacity import DRAFT, TARGET, Capacity, SpeculativeConfig
from workers.protocol.requests import (
    BeamRequest,
    EchoRequest,
    Request,
    SamplingParams,
    ScoreRequest,
)

FAULTY_S = 20
MAX_HEALING_S = 1000
PROPOSERS = "ngram", "model", "eagle3", "medusa", "redrafter"
UNSPELLABLE = ((VOCAB_SIZE, VOCAB_SIZE),)  # bad words that only need a draw's history
STATE_POOL = PoolId(TARGET, RecurrentStateSpec((1,), 2, 1))
RATES = {
    "lost message": 0.01,
    "late message": 0.005,
    "reordered message": 0.01,
    "late write": 0.04,
    "failed write": 0.03,
    "slow step": 0.01,
    "slow copy": 0.02,
}
DISK_RATES = {"slow disk": 0.01, "full disk": 0.3, "damaged block": 0.1}


class World:
    def __init__(
        self, seed, with_killer=False, with_state=False, with_adapters=False, with_reuse=False
    ):
        self._with_killer = with_killer
        self.rng = rng = random.Random(seed)
        self.clock = Clock()
        self.seen = Counter()
        self.deaths = Counter()
        self.nodes = {}
        self.workers, self.ingresses = [], []  # the living
        self._cuts = []
        self._prompts = []
        # Each run has only some kinds of fault, so that no kind always hides another.
        self._rates = {
            kind: rate * rng.random()
            for kind, rate in RATES.items()
            if rng.random() < 0.4 or (with_killer and "message" in kind)
        }
        self.disaggregate = rng.choice(["always", "always", "auto", "never"])
        is_adaptive = self.disaggregate != "never" and rng.random() < 0.3
        self.targets = (
            Targets(rng.choice([0.05, 2]), rng.choice([0.05, 2])) if is_adaptive else None
        )
        self.proposer = rng.choice([None, None, None, "model", *PROPOSERS])
        self.draft_accuracy, self.draft_context = (
            rng.choice([0.2, 0.8, 1]),
            rng.choice([40, 99, 99]),
        )
        self._hosts = ["a", "b", "c"][: rng.randint(1, 3)]
        has_draft_kv = self.proposer in ("model", "eagle3")
        self.roots = {
            model: {adapter: Prefix(adapter=adapter) for adapter in ("", *ADAPTERS)}
            for model in [TARGET, DRAFT][: 1 + has_draft_kv]
        }
        # Drawn apart, so that a seed has the same cluster with adapters and without.
        self._adapters_rng = random.Random(f"adapters {seed}")
        self._has_adapters = self._adapters_rng.random() < 0.25 or with_adapters
        # With reuse, more workers drain, and most have disks.
        self._reuse_rng = reuse_rng = random.Random(f"reuse {seed}")
        self._with_reuse = reuse_rng.random() < 0.3 or with_reuse
        self._has_disks = reuse_rng.random() < (0.6 if self._with_reuse else 0.15)
        self.disks = {host: Disk(reuse_rng.choice([8, 60, 2000])) for host in self._hosts}
        for kind, rate in DISK_RATES.items():
            if reuse_rng.random() < 0.4:
                self._rates[kind] = rate * reuse_rng.random()
        self._keys = reuse_rng.choice([1, 1, 3])
        windows = [None, None, None, 2, 3, 5, 8, 13, 24]
        # Drawn apart, so that a seed has the same cluster whatever the kinds of its pools.
        self._kinds_rng = kinds_rng = random.Random(f"kinds {seed}")
        is_latent = kinds_rng.random() < 0.2
        pools = dict.fromkeys(
            PoolId(m, LatentAttentionSpec((0,), 1, 1) if is_latent and not w else attention_spec(w))
            for m in self.roots
            for w in rng.sample(windows, rng.randint(1, 3))
        )
        self.state_pool = STATE_POOL if kinds_rng.random() < 0.3 or with_state else None
        layouts = (*pools, STATE_POOL) if self.state_pool else tuple(pools)
        self.layout = Layout("prefix", rng.choice([1, 2, 4, 4, 8]), layouts, {})
        self._draft_options = _draw_draft_options(seed, self.proposer, self.state_pool)
        for role in ["prefill"] * rng.choice([0, 1, 1, 2, 3]) + ["decode"] * rng.randint(1, 3):
            self._start_worker(role, self._draw_capacity())
        for _ in range(rng.randint(1, 2)):
            self._start_ingress()

    def run(self):
        rng = self.rng
        bursts = [1 + rng.random() * (FAULTY_S - 2) for _ in range(rng.randint(1, 6))]
        for number in range(rng.randint(5, 30)):
            self.clock.after(rng.choice(bursts) + rng.random() / 2, self._arrive, number)
        faults = [self._crash, self._freeze, self._partition, self._drain, self._crash_ingress]
        for fault in rng.choices(faults, [3, 3, 3, 2, 1], k=rng.choice([0, 1, 2, 3, 6])):
            self.clock.after(rng.choice(bursts) + rng.random() * 2, fault)
        for _ in range(rng.randint(1, 3) if self._with_reuse else 0):
            self.clock.after(rng.choice(bursts) + rng.random() * 2, self._drain)
        for _ in range(rng.randint(0, 4) if self.targets else 0):
            self.clock.after(rng.choice(bursts) + rng.random(), self._flip_a_role)
        self.clock.run_for(FAULTY_S + 2)

        self._rates = {}
        calm_checks = 0
        while calm_checks < 2:
            self.clock.run_for(1)
            problem = self._first_problem()
            calm_checks = 0 if problem else calm_checks + 1
            assert self.clock.now < MAX_HEALING_S, problem
        assert self.deaths["poisoned"] <= 2 * MAX_DEATHS + self.seen["fault"]
        is_faultless = self.seen["fault"] == self.seen["drain"] and not self.deaths["poisoned"]
        assert not (is_faultless and self.deaths["drain timed out"]), "a drain never ended"
        self.seen["preemption"] += sum(w.core.scheduler.preemptions for w in self.workers)
        return self.seen + self.deaths

    def chance(self, kind):
        happens = kind in self._rates and self.rng.random() < self._rates[kind]
        if happens:
            self.seen.update([kind, "fault"])
        return happens

    def reaches(self, one, other):
        return not self._cuts or (one.host, other.host) not in self._cuts

    def kill(self, worker, cause):
        """Ray reports the death to each ingress, and Serve starts a replacement."""
        if worker.alive:
            worker.alive = False
            self.workers.remove(worker)
            self.deaths[cause] += 1
            for ingress in self.ingresses:
                ingress.later(
                    self.rng.choice([0.02, 0.02, 9]) if cause == "crashed" else 0.05,
                    ingress.bury,
                    worker,
                )
            replacement = worker.info.role, worker.info.capacity
            self.clock.after(1 + self.rng.random() * 8, self._start_worker, *replacement)

    def _draw_capacity(self):
        rng, size = self.rng, self.layout.block_size
        tokens = {TARGET: [48, 64, 100, 400], DRAFT: [24, 64, 100, 400, 400]}
        blocks = {
            pool: self._kinds_rng.choice([8, 12, 24, 80])
            if pool.spec.holds_states
            else rng.choice(tokens[pool.model]) // size
            for pool in self.layout.pools
        }
        batch_tokens = {model: rng.choice([3, 8, 16, 64]) for model in self.roots}
        host_blocks = rng.choice([0, 0, 24, 400]) // size
        speculation = None
        if kind := self.proposer:
            context, options = self.draft_context if kind == "model" else 99, self._draft_options
            depth, rows, slots = map(rng.choice, ([1, 3, 5], [8, 256], [4, 99, 99]))
            overlaps = kind != "ngram" and rng.random() < 0.8 and not options["searches"]
            tokens = depth + options["branches"] - 1
            speculation = SpeculativeConfig(
                kind, tokens, depth, rows, context, slots, overlaps, **options
            )
        if kind == "eagle3":
            batch_tokens[DRAFT] = batch_tokens[TARGET]
        sequences = rng.choice([3, 8, 256])
        host_states = self._kinds_rng.choice([2, 40]) if host_blocks and self.state_pool else 0
        capacity = Capacity(
            size, blocks, batch_tokens, sequences, host_blocks, speculation, host_states
        )
        if self._has_disks and self._reuse_rng.random() < 0.8:
            targets = [pool for pool in blocks if pool.model == TARGET]
            batch_blocks = dict.fromkeys(targets, self._reuse_rng.choice([1, 4, 16]))
            capacity = replace(capacity, disk_batch_blocks=batch_blocks)
        if not self._has_adapters:
            return capacity
        # Now and then a worker has other files for one of them.
        adapters = self._adapters_rng.choices([ADAPTERS, (*ADAPTERS[:-1], "other")], [4, 1])[0]
        slots = self._adapters_rng.choice([1, 1, 2, 3])
        return replace(capacity, adapters=adapters, adapter_slots=slots, adapter_bytes=1 << 24)

    def _start_worker(self, role, capacity):
        worker = Worker(
            self, f"{role}-{len(self.nodes)}", role, self.rng.choice(self._hosts), capacity
        )
        self.workers.append(worker)
        for ingress in self.ingresses:
            ingress.later(self.rng.random() / 2, ingress.discover, worker)

    def _start_ingress(self):
        ingress = Ingress(self, f"ingress-{len(self.nodes)}", self.rng.choice(self._hosts))
        self.ingresses.append(ingress)
        for worker in self.workers:
            ingress.later(self.rng.random() / 2, ingress.discover, worker)

    def _arrive(self, number):
        rng = self.rng
        earlier = rng.choice(self._prompts) if self._prompts and rng.random() < 0.6 else []
        prompt = earlier[: rng.randint(0, 60)] + rng.choices(
            range(VOCAB_SIZE), k=rng.randint(0, 30)
        )
        prompt = prompt[:60] or [0]
        self._prompts.append(prompt)
        seed = rng.randrange(3)
        if number == 0 and (rng.random() < 0.1 or self._with_killer):
            prompt, seed = rng.choice([([*prompt, POISON, 0], seed), (prompt, SLOW_POISON)])
        grammar = rng.choices(["", "any", TOO_COMPLEX], [20, 5, 1])[0]
        penalty, bad_words = rng.choices([(0, ()), (1, ()), (0, UNSPELLABLE)], [3, 2, 1])[0]
        adapter = self._adapters_rng.choice(["", *ADAPTERS]) if self._has_adapters else ""
        request = Request(
            id=f"r{number}",
            prompt=Prompt(prompt, rng.choices(SALTS, [5, 1])[0], adapter),
            max_tokens=rng.randint(1, 25),
            sampling=SamplingParams(seed=seed, presence_penalty=penalty, bad_words=bad_words),
            n=rng.choice([1, 1, 1, 2, 3]),
            stop_tokens=frozenset(rng.choice([[], [0]])),
            priority=rng.choices([0, -1, 1], [6, 1, 1])[0],
            grammar=grammar,
            grammar_id=rng.choice(["", grammar]),
        )
        if number:
            kinds = lambda r: r, self._as_beams, self._as_scoring, self._as_echo
            request = rng.choices(kinds, [8, 1, 1, 1])[0](request)
        tenant = Tenant(self._reuse_rng.randrange(self._keys), request.prompt.salt.encode())
        request = replace(request, tenant=tenant)
        if self.ingresses:
            ingress = rng.choice(self.ingresses)
            ingress.later(0, ingress.accept, request)

    def _as_beams(self, request):
        beam_width, length_penalty = self.rng.choice([1, 2, 4]), self.rng.choice([0, 1, 2])
        return BeamRequest(**asdict(request) | {"n": beam_width}, length_penalty=length_penalty)

    def _as_echo(self, request):
        return EchoRequest(request.id, request.prompt.with_tokens([*request.prompt.tokens, 1]), 1)

    def _as_scoring(self, request):
        lengths = self.rng.choices([1, 2, 5, 20], k=self.rng.randint(1, 12))
        items = [self.rng.choices(range(VOCAB_SIZE), k=length) for length in lengths]
        self._prompts.append(
            request.prompt.tokens + items[0] + items[-1]
        )  # must not hit what they wrote
        return ScoreRequest(request.id, request.prompt, 1, items=items, labels=[3, 1])

    def _victim(self, nodes, fault):
        self.seen.update([fault, "fault"])
        return self.rng.sample(nodes, min(1, len(nodes)))

    def _flip_a_role(self):
        role = self.rng.choice(["prefill", "decode"])
        for worker in self.rng.sample(self.workers, min(1, len(self.workers))):
            for ingress in self.ingresses:
                ingress.later(0, ingress.flip, worker, role)

    def _crash(self):
        for worker in self._victim(self.workers, "crash"):
            self.kill(worker, "crashed")

    def _crash_ingress(self):
        for ingress in self._victim(self.ingresses, "ingress crash"):
            ingress.alive = False
            self.ingresses.remove(ingress)
            self.clock.after(self.rng.random() * 5, self._start_ingress)

    def _freeze(self):
        for node in self._victim(self.workers + self.ingresses, "freeze"):
            node.frozen = True
            duration = self.rng.choice([3, 12, 12, 90]) * self.rng.random()
            self.clock.after(duration, node.thaw)
            if node in self.workers and duration > 7 and self.rng.random() < 0.6:
                self.clock.after(7, self.kill, node, "frozen")

    def _partition(self):
        for host in self._victim(self._hosts, "partition"):
            cuts = [(host, other) for other in self._hosts if other != host]
            cuts += [cut[::-1] for cut in cuts] * self.rng.choice([0, 1, 1])  # or one way only
            self._cuts += cuts
            self.clock.after(
                self.rng.random() * 20, lambda cuts=cuts: list(map(self._cuts.remove, cuts))
            )

    def _drain(self):
        for worker in self._victim(self.workers, "drain"):
            worker.later(0, worker.post, worker.core.drain)
            self.clock.after(30, self._end_drain, worker)

    def _end_drain(self, worker):
        """With no peer to take its requests, a worker may simply have too many to finish."""
        is_alone = all(other.core._drain.has_begun for other in self.workers)
        self.kill(
            worker, "drain cut short" if is_alone and worker.core._owners else "drain timed out"
        )

    def _first_problem(self):
        """Why the cluster is not yet idle and clean, if it is not."""
        for node in self.workers + self.ingresses:
            if node.frozen or not all(self.nodes[peer].alive for peer in node.links.peers):
                return f"{node.address} is frozen, or remembers a dead peer"
        for worker in self.workers:
            status = worker.core.status()
            if any(pool.held or pool.pinned for pool in status.pools + status.host_pools):
                return f"{worker.address} is not clean: {status}"
            accepted = status.accepted_by_position
            assert sum(accepted) == status.accepted_draft_tokens <= status.draft_tokens
            assert [status.drafts, *accepted] == sorted([status.drafts, *accepted], reverse=True)
            if worker.remembers_work():
                return f"{worker.address} remembers work that has ended"
        for ingress in self.ingresses:
            if unfinished := [client.request for client in ingress.clients if client.due]:
                return f"never finished: {unfinished[0]}"
            if any(ingress.dispatcher.unstarted.values()) or ingress.dispatcher.unstarted_by_tenant:
                return f"{ingress.address} still counts a request as queued"
            if ingress.dispatcher._migrations or ingress.dispatcher._warming:
                return f"{ingress.address} is still moving KV"
            views = ingress.dispatcher.router.workers.values()
            if not any(view.role == "decode" for view in views):
                return f"{ingress.address} has no decode worker"
            for worker in self.workers:
                view = ingress.dispatcher.router.workers.get(worker.address)
                if not view or not view.ready or view.queued_s(self.clock.now) or view.sequences:
                    return f"{ingress.address} thinks {worker.address} is away or busy"
                if view.role != (worker.core._role or worker.info.role):
                    return f"{ingress.address} is wrong about the role of {worker.address}"
                if any(map(view.missing_adapter_slots, view.info.capacity.adapters)):
                    return f"{ingress.address} thinks that {worker.address} uses an adapter"
                if view.free_blocks != view.blocks:
                    return f"{ingress.address} thinks that {worker.address} holds blocks"
                if not _is_current(ingress.dispatcher.router.index, view.index_id, worker):
                    return f"{ingress.address} has a stale index of {worker.address}"
        return None


def _draw_draft_options(seed, proposer, state_pool):
    """Drawn apart, so that a seed has the same cluster however its drafts are made."""
    rng = random.Random(f"drafts {seed}")
    branches, is_adaptive = 1 if state_pool else rng.choice([1, 1, 2, 3]), rng.random() < 0.3
    searches = proposer != "ngram" and (branches > 1 or rng.random() < 0.3)
    return {"branches": branches, "is_adaptive": is_adaptive, "searches": searches}


def _is_current(index, index_id, worker):
    for id, device in worker.pools.items():
        host = worker.core.host_tier.pools.get(id)
        stored = set(device.by_hash), {*device.by_hash, *host.by_hash} if host else set()
        believed = tuple(
            {block_hash for block_hash, bits in index.holders[id].items() if bits >> bit & 1}
            for bit in (2 * index_id, 2 * index_id + 1)
        )
        on_disk = set(worker.core.disk_tier.stored.get(id, ()))
        if on_disk != index.members[index_id].disk.get(id, set()):
            return False
        if id.model == TARGET and believed != stored:
            return False
    return True


def simulate(seed, **options):
    """What happened, by kind. `options` are those of `World`."""
    try:
        return World(seed, **options).run()
    except Exception as error:
        flags = "".join(f" --{name.replace('_', '-')}" for name, is_on in options.items() if is_on)
        error.add_note(f"Replay it: python -m tests.sim --first {seed} --seeds 1{flags}")
        raise
