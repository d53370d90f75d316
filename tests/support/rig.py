"""Real engines, real NIXL and a real dispatcher in one process, stepped by the test."""

import queue
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from math import inf
from pathlib import Path
from unittest import mock

import torch
from msgspec import structs

from cluster.ingress.dispatcher import Dispatcher
from cluster.ingress.open_request import Failure
from cluster.routing.options import Candidate
from cluster.routing.router import Router
from kvtransfer.messages import PeerPrefix
from kvtransfer.prompt import Prompt
from tests.support.models import prompt_of
from tests.support.ranks import in_thread
from tests.support.reference import assert_same
from tests.support.steadiness import Transit, ignore_latency
from workers.config.settings import RankInfo, RankResources, WorkerConfig
from workers.engine.engine import Engine
from workers.engine.startup import load_rank
from workers.protocol.capacity import TARGET
from workers.protocol.mailbox import Mailbox
from workers.protocol.messages import ToIngress
from workers.protocol.requests import Request, SamplingParams
from workers.runner.parallel.follower import Follower

DEFAULTS = {"device": "cpu", "dtype": "float32", "max_batch_tokens": 32, "kv_cache_tokens": 1024}
POISON = 1e4
GIVE_UP_S = 120


def make_engine(model, role, depth=None, blocks=None, tp_size=1, start_rank=None, **settings):
    """An engine that overwrites each block as it is handed out, so that stale KV cannot pass.

    Its other ranks, in `followers`, run on threads, unless `start_rank` starts each elsewhere.
    """
    if draft := settings.get("draft_model"):  # or the drafts would depend on the machine's speed
        settings = {"draft_tokens": 8 if draft == "ngram" else 4} | settings
    config = WorkerConfig(**{"model": model} | DEFAULTS | settings)
    folder = tempfile.TemporaryDirectory()
    rank_infos = [RankInfo(rank, tp_size, Path(folder.name)) for rank in range(tp_size)]
    resources, loading = RankResources(memory=0.3), []
    for rank_info in rank_infos[1:]:
        if start_rank:
            start_rank(config, resources, rank_info)
        else:
            loading.append(in_thread(load_rank, config, resources, rank_info))
    loaded = load_rank(config, resources, rank_infos[0])
    others = [future.result() for future in loading]
    loaded.backend.steps_in_flight = depth or loaded.backend.steps_in_flight
    if depth == 2 and (drafts := loaded.capacity.speculation) and config.device == "cpu":
        drafts = structs.replace(
            drafts, overlaps=drafts.proposer != "ngram" and not drafts.searches
        )
        loaded = replace(loaded, capacity=structs.replace(loaded.capacity, speculation=drafts))
    for pool in loaded.capacity.blocks:
        if not pool.spec.holds_states and pool.spec.window in (blocks or {}):
            loaded.capacity.blocks[pool] = blocks[pool.spec.window]
    joining = [in_thread(Follower, other) for other in others]
    engine = Engine(loaded, role, "127.0.0.1")
    engine.followers, engine.folder = [future.result() for future in joining], folder
    for follower in engine.followers:
        in_thread(follower.run).add_done_callback(lambda _, own=follower: own.close())
    for id, pool in engine.core.scheduler.pools.items():
        tensors = [own.runner.pools[id] for own in (loaded, *others) if id in own.runner.pools]
        poison = torch.nan if id.spec.holds_states else POISON
        pool.allocate = _poisoning(pool.allocate, tensors, poison)
    return engine


def _poisoning(allocate, tensors, poison):
    @torch.inference_mode()
    def allocate_poisoned():
        block = allocate()
        for tensor in tensors:
            tensor[block] = min(poison, torch.finfo(tensor.dtype).max)
            if tensor.is_cuda:
                torch.cuda.synchronize()  # or it could land after a peer's write
        return block

    return allocate_poisoned


class Run:
    def __init__(self, request):
        self.request = request
        self.samples = defaultdict(list)
        self.finishes = []
        self.cached_tokens = None
        self.failure = None

    def __call__(self, event):
        if isinstance(event, Failure):
            self.failure = event.reason
            return
        self.samples[event.choice] += event.samples
        self.cached_tokens = event.cached_tokens
        self.finishes += [event.finish] * bool(event.finish)

    @property
    def done(self):
        return self.failure is not None or len(self.finishes) == self.request.n

    def tokens(self, choice=0):
        return [sample.token for sample in self.samples[choice]]


class Rig:
    """`prefill` and `decode` are each one worker's own settings; `prefill=None` is colocated."""

    def __init__(self, model, prefill=(), decode=(), uses_latency=False, **settings):
        self.model = model
        self.merged = {}  # the model that judges each adapter, by digest
        self.p = (
            None if prefill is None else make_engine(**self._settings("prefill", settings, prefill))
        )
        self.d = make_engine(**self._settings("decode", settings, decode))
        self.engines = [engine for engine in (self.p, self.d) if engine]
        self.paused = set()
        self.dispatcher = Dispatcher(Router("always"), recovery_timeout_s=300)
        self._ids = count()
        self._inbox = queue.Queue()
        self._mailbox = Mailbox("test", "127.0.0.1", ToIngress, lambda *mail: self._inbox.put(mail))
        if not uses_latency:
            ignore_latency(self.dispatcher.router)
        self._transit = Transit(self._mailbox)
        for engine in self.engines:
            self._transit.follow(engine)
            self.dispatcher.add_worker(engine.info)
        self.until(lambda: all(view.ready for view in self.dispatcher.router.workers.values()))

    def _settings(self, role, common, own):
        return {"model": self.model, "role": role} | common | dict(own)

    def submit(
        self,
        prompt,
        max_tokens=6,
        split=True,
        sampling=None,
        kind=Request,
        salt="",
        adapter="",
        **options,
    ):
        params = SamplingParams(**{"logprobs": 0} | (sampling or {}))
        prompt = Prompt(prompt, salt, adapter)
        run = Run(kind(f"r{next(self._ids)}", prompt, max_tokens, params, **options))
        self.dispatcher.router.disaggregate = "always" if split else "never"
        self.dispatcher.submit(run.request, run)
        return run

    def submit_on(
        self, decode, prompt, *arguments, prefill=None, holder=None, may_migrate=False, **options
    ):
        """On these engines, whatever the router would predict."""
        router = self.dispatcher.router
        views = [router.workers[engine.info.address] for engine in (decode, prefill) if engine]

        def place(job, *_):
            forecast, past = router._forecast(job)
            choices = [*map(Candidate, views, forecast.estimates(views)), None]
            route = router._add_route(*choices[:2], job.n, past, job.adapter)
            route.peer_prefix = holder and PeerPrefix(
                holder.info.address, (len(prompt) - 1) // 16 * 16
            )
            return route

        with mock.patch.object(router, "place", place):
            run = self.submit(prompt, *arguments, **options)
        if not may_migrate:
            self.dispatcher._streams[run.request.id].next_migration_s = inf
        return run

    def tick(self):
        self._transit.wait_for_stragglers()
        while not self._inbox.empty():
            self.dispatcher.on_message(*self._inbox.get())
        self.dispatcher.on_tick(time.monotonic())
        for to, message in self.dispatcher.outbox.take().messages:
            self._mailbox.send(to, message)
        if not any([engine.tick() for engine in self.engines if engine not in self.paused]):  # noqa: C419
            time.sleep(0.0005)

    def until(self, condition):
        deadline = time.monotonic() + GIVE_UP_S
        while not condition():
            assert time.monotonic() < deadline, [engine.status for engine in self.engines]
            self.tick()

    def finish(self, *runs):
        self.until(lambda: all(run.done for run in runs))
        assert [run.failure for run in runs] == [None] * len(runs)

    def assert_same(self, *runs):
        self.finish(*runs)
        for run in runs:
            for choice in range(run.request.n):
                tokens, logprobs = run.tokens(choice), [s.logprob for s in run.samples[choice]]
                assert (
                    len(tokens) == run.request.max_tokens or tokens[-1] in run.request.stop_tokens
                )
                greedy = run.request.sampling == SamplingParams(
                    logprobs=run.request.sampling.logprobs
                )
                prompt = run.request.prompt
                model = self.merged[prompt.adapter] if prompt.adapter else self.model
                assert_same(model, prompt.tokens, tokens, logprobs, greedy)

    def same(self, prompt, *arguments, **options):
        run = self.submit(prompt, *arguments, **options)
        self.assert_same(run)
        return run

    def blocks_in_use(self):
        pools = (pool for e in self.engines for pool in e.status.pools + e.status.host_pools)
        return sum(pool.held + pool.pinned for pool in pools)

    def assert_clean(self):
        """Nothing is held or pinned, and a request that needs nearly a whole pool succeeds."""
        self.until(lambda: self.blocks_in_use() == 0)
        capacity = self.d.info.capacity
        blocks = min(n for pool, n in capacity.blocks.items() if pool.model == TARGET)
        room = min(blocks * capacity.block_size, 400)
        self.same(prompt_of(room - 2, seed="large"), 2)
        self.until(lambda: self.blocks_in_use() == 0)

    def add(self, role, **settings):
        engine = make_engine(self.model, role, **settings)
        self.engines.append(engine)
        self._transit.follow(engine)
        self.dispatcher.add_worker(engine.info)
        self.until(lambda: self.dispatcher.router.workers[engine.info.address].ready)
        return engine

    def kill(self, engine):
        self.engines.remove(engine)
        engine.close()
        self.dispatcher.remove_worker(engine.info.address)

    def hold_writes(self, rank=0):
        """Keeps one prefill rank's writes from NIXL until they are released."""
        transport = self.p._transports._transports[rank]
        held = HeldWrites(transport.write)
        transport.write = held.take
        return held

    def close(self):
        with ThreadPoolExecutor() as pool:  # each waits for its threads to wake
            list(pool.map(lambda part: part.close(), [self._mailbox, *self.engines]))


class HeldWrites:
    def __init__(self, write):
        self.writes = []
        self.holding = True
        self._write = write

    def take(self, write):
        (self.writes.append if self.holding else self._write)(write)

    def release(self, **changes):
        self.holding = False
        for write in self.writes:
            self._write(replace(write, **changes))
