"""Keeps a gateway's workers equal to the live engine actors of its application."""

import asyncio
import logging
import secrets
from collections import Counter
from hashlib import sha256
from typing import get_args

import ray
from ray import serve
from ray.exceptions import RayError

from cluster.ingress.gateway import Gateway
from workers.protocol.messages import Role

logger = logging.getLogger(__name__)

DISCOVERY_INTERVAL_S = 0.25


def new_engine_name(model: str) -> str:
    return _prefix(model) + secrets.token_hex(8)


class Membership:
    """Polls Ray's named actors, and adds workers to a gateway or removes them to match."""

    def __init__(self, model: str, gateway: Gateway) -> None:
        self._prefix = _prefix(model)
        self._gateway = gateway
        self._followed: dict[str, asyncio.Task[None]] = {}
        self._discovery = asyncio.create_task(self._discover())

    def check(self) -> None:
        if self._discovery.done():
            self._discovery.result()

    async def _discover(self) -> None:
        while True:
            try:
                names = await asyncio.to_thread(ray.util.list_named_actors)
                if self._gateway.workers("decode") and not self._gateway.started.is_set():
                    self._gateway.expect(await asyncio.to_thread(_requested))
            except RayError as error:
                logger.warning("Cannot list workers; keeping those already known: %s", error)
            else:
                alive = {name for name in map(str, names) if name.startswith(self._prefix)}
                for name in self._followed.keys() - alive:
                    self._followed.pop(name).cancel()
                for name in alive - self._followed.keys():
                    self._followed[name] = asyncio.create_task(self._follow(name))
            await asyncio.sleep(DISCOVERY_INTERVAL_S)

    async def _follow(self, name: str) -> None:
        """Keeps the worker in the gateway from when it is ready until this is cancelled."""
        try:
            engine = await asyncio.to_thread(ray.get_actor, name)
            info, status = await engine.info.remote(), await engine.status.remote()
        except (RayError, ValueError):
            self._followed.pop(name, None)  # it is out of reach, or failing; look again
            return
        self._gateway.add_worker(info, engine.status.remote, status.generated_tokens > 0)
        try:
            await asyncio.Event().wait()
        finally:
            self._gateway.remove_worker(info.address)


def _requested() -> Counter[str]:
    """Return how many workers of each role Serve means to run.

    The config cannot tell, as a count can be overridden, or follow the load.
    """
    application = serve.status().applications.get(serve.get_replica_context().app_name)
    requested = Counter[str]()
    for role in get_args(Role):
        if application and (deployment := application.deployments.get(role)):
            states = deployment.replica_states.items()
            requested[role] = sum(count for state, count in states if state != "STOPPING")
    return requested


def _prefix(model: str) -> str:
    # While an update changes the model or its commit, each ingress must keep to its own workers.
    app = serve.get_replica_context().app_name
    return f"baton/{app}/{sha256(model.encode()).hexdigest()[:8]}/"
