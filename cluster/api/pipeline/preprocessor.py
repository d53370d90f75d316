"""The entry to the pipeline, which prepares requests off the event loop and admits them."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

from cluster.api.grammars.builders import check_compiles
from cluster.api.grammars.compile_scope import compile_scope
from cluster.api.pipeline.attribution import attributed, tenant_of
from cluster.api.pipeline.generation import Generation
from cluster.api.pipeline.lora import AdapterMissing, workers_with
from cluster.api.pipeline.preparation import PreparedGeneration, prepare_generation
from cluster.api.pipeline.served_model import ServedModel
from cluster.api.protocol.body import Body
from cluster.api.protocol.errors import ApiError, ClientGone
from cluster.api.protocol.requests import Client, GenerationRequest
from cluster.config.settings import Config
from cluster.ingress.gateway import Gateway
from kvtransfer.tenant import Tenant
from workers.protocol.messages import WorkerInfo
from workers.protocol.requests import Request

THREADS = 4  # in each pool

B = TypeVar("B", bound=Body)
T = TypeVar("T")
Build = Callable[[B, list[WorkerInfo]], T]  # from a body and the decode workers


class _Threads:
    """A pool of threads, for which no API key has more than a poolful of jobs ahead of another."""

    def __init__(self, name: str) -> None:
        self._pool = ThreadPoolExecutor(THREADS, name)
        self._turns = defaultdict[int, asyncio.Semaphore](lambda: asyncio.Semaphore(THREADS))

    async def run(self, key: int, work: Callable[[], T]) -> T:
        async with self._turns[key]:
            return await asyncio.wrap_future(self._pool.submit(work))


class Preprocessor:
    """Parses, tokenizes and validates on threads, and answers 429 when a key's queue is full."""

    def __init__(self, config: Config, model: ServedModel, gateway: Gateway) -> None:
        self._heeds_priority = config.scheduling_policy == "priority"
        self._model = model
        self._gateway = gateway
        self._threads = _Threads("preprocessor")
        # These can take many seconds, which a plain request must not wait out.
        self._large_body_threads, self._grammar_threads = _Threads("large"), _Threads("grammars")
        self._preparing = Counter[int]()  # by API key

    def check_room(self, client: Client) -> None:
        """Refuse one more request if those that are queued or being prepared are at the limit."""
        self._require_room(client, self._preparing[client.key] + 1)

    async def prepare(
        self, client: Client, parse: Callable[[], B], build: Build[B, T], is_large: bool
    ) -> tuple[B, T]:
        """Parse a body and build something from it, both on a thread, once there is a worker.

        Whatever it builds for workers gets its tenant, and the adapter that its `model` names.
        """
        self.check_room(client)

        def work(decoders: list[WorkerInfo]) -> tuple[B, T]:
            body = parse()
            self._model.check_name(body.model)
            tenant = tenant_of(client, body)
            self._require_room(client, 1, tenant)  # before it is tokenized
            if adapter := self._model.adapters.get(body.model or "", ""):
                decoders = workers_with(adapter, decoders)
            return body, attributed(build(body, decoders), adapter, tenant)

        threads = self._large_body_threads if is_large else self._threads
        with self._counted(client):
            decoders = self._gateway.decoders() or await self._wait_for_decoders(client)
            try:
                return await threads.run(client.key, partial(work, decoders))
            except AdapterMissing as missing:
                if not self._gateway.is_updating:
                    raise
                decoders = await self._wait_for_decoders(client, missing.adapter)
            return await threads.run(client.key, partial(work, decoders))

    def build_generation(
        self, request: GenerationRequest, decoders: list[WorkerInfo]
    ) -> PreparedGeneration:
        """The step that `prepare` runs for a generation, before `admit_generation`."""
        if not self._heeds_priority:
            request = replace(request, priority=0)
        request = replace(request, cache_salt=self._model.cache_salt(request.cache_salt))
        return prepare_generation(request, self._model, decoders)

    async def admit_generation(self, prepared: PreparedGeneration, client: Client) -> Generation:
        if grammar := prepared.constraints.grammar:
            with compile_scope(client.disconnected) as scope:
                check = partial(scope.run, check_compiles, grammar.field, grammar.text)
                with self._counted(client):
                    await self._grammar_threads.run(client.key, check)
        self.admit(client, prepared.worker_requests)
        return Generation(prepared, self._model, self._gateway, client)

    def admit(self, client: Client, worker_requests: Sequence[Request]) -> None:
        if self._gateway.queued(client.key):  # or a long list of prompts could never get in
            self._require_room(client, len(worker_requests), worker_requests[0].tenant)

    async def _wait_for_decoders(self, client: Client, adapter: str = "") -> list[WorkerInfo]:
        """A request is validated against the workers' limits, so it cannot queue before that."""
        gone = asyncio.ensure_future(client.disconnected())
        found = asyncio.ensure_future(self._gateway.wait_for_decoders(adapter))
        try:
            await asyncio.wait([gone, found], return_when=asyncio.FIRST_COMPLETED)
            if gone.done():
                raise ClientGone
        finally:
            gone.cancel()
            found.cancel()
        if not found.result():
            raise ApiError(None, "no worker became ready in time", status=503)
        return found.result()

    @contextmanager
    def _counted(self, client: Client) -> Iterator[None]:
        self._preparing[client.key] += 1
        try:
            yield
        finally:
            self._preparing[client.key] -= 1

    def _require_room(self, client: Client, requests: int, tenant: Tenant | None = None) -> None:
        if not self._gateway.has_room_for(client.key, requests, tenant):
            raise ApiError(None, "too many requests are waiting", status=429)
