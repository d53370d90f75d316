"""Serve's replicas: the ingress, and a small supervisor for each engine actor."""

import asyncio
import contextlib
import gc
import os
import signal
from collections import deque
from functools import partial
from statistics import fmean
from typing import Any, Literal, NamedTuple

import psutil
import ray
from ray import serve
from ray.exceptions import RayError
from starlette.types import ASGIApp

from cluster.api.routes import create_app
from cluster.api.served_model import ServedModel
from cluster.api.server import HttpServer, listen
from cluster.api.tokenizer import without_torch
from cluster.config import API_KEY_VARIABLE, Config, read_api_key
from cluster.gateway import Gateway
from cluster.serve.membership import Membership, new_engine_name
from cluster.serve.resources import Allotment
from cluster.serve.scaling import DEMAND, demand
from workers.actor import EngineActor
from workers.errors import StartupError
from workers.links import SILENCE_S
from workers.models.files import locate
from workers.protocol import Role, WorkerInfo

DRAIN_POLL_S = 0.1
FROZEN_AFTER_S = SILENCE_S + 1
DEMANDS_REMEMBERED = 6  # Serve asks for one in about six health checks, and queues come in bursts


class Exposure(NamedTuple):
    """How an ingress is reached, besides through Serve's proxy."""

    # A port is shared only by one application's ingresses; two servers on one would be a trap.
    port_use: Literal["own", "shared"] | None = None
    needs_key: bool = False
    notice_s: float = 0  # between failing /health and closing the port


class Supervisor:
    """Owns one engine actor, which starts in this replica's placement group and dies with it."""

    async def __init__(self, config: Config, role: Role, allotment: Allotment) -> None:  # type: ignore[misc]
        # Only here is it known: `serve run` and RayService can add autoscaling after `build`.
        autoscales = serve.get_replica_context()._deployment_config.autoscaling_config
        if config.adaptive_roles and autoscales:
            raise StartupError(
                f"adaptive_roles cannot be used with autoscaling, which the {role} deployment has:"
                " each would undo the other's changes"
            )
        self._demand = partial(demand, config, role)
        self._demands = deque[float]([0], maxlen=DEMANDS_REMEMBERED)
        here = ray.get_runtime_context().get_node_id()
        (node,) = (node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
        share = allotment.share(node, psutil.virtual_memory().total)
        worker = config.worker.model_copy(update={"device": allotment.device})
        options = {"num_cpus": allotment.cpus, "num_gpus": allotment.gpus}
        actor: Any = ray.remote(EngineActor).options(name=new_engine_name(config.model), **options)
        self._engine = actor.remote(worker, share, role)
        self._pid: int = (await self._engine.info.remote()).pid

    async def check_health(self) -> None:
        try:
            status = await asyncio.wait_for(self._engine.status.remote(), FROZEN_AFTER_S)
        except TimeoutError:
            # It is on this node. Until it is dead, its peers must assume that it could still write.
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
            raise
        self._demands.append(self._demand(status))

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {DEMAND: fmean(self._demands)}

    async def __del__(self) -> None:
        with contextlib.suppress(RayError, TimeoutError):
            await self._engine.drain.remote()
            while True:  # until it has gone; it would die with us
                await self.check_health()
                await asyncio.sleep(DRAIN_POLL_S)


@serve.ingress()
class Ingress:
    async def __init__(self, config: Config, exposure: Exposure, *workers: object) -> None:  # type: ignore[misc]
        # `workers` are bound only to make them part of the application.
        key = config.api_key or read_api_key()
        if exposure.needs_key and not key:
            raise StartupError(
                f"{API_KEY_VARIABLE} was set where the application was built, but not on this node"
            )
        self._notice_s = exposure.notice_s
        with without_torch():
            model = ServedModel(config, locate(config.model, weights=False))
        self._gateway = Gateway(config, ray.util.get_node_ip_address(), bool(exposure.port_use))
        self._membership = Membership(config.model, self._gateway)
        self._api = create_app(model, self._gateway, key)
        gc.freeze()  # or each full collection would stall every stream to walk the libraries
        if exposure.port_use:
            self._server = HttpServer(
                self._api, listen(config.host, config.port, shared=exposure.port_use == "shared")
            )

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._api

    async def check_health(self) -> None:
        self._gateway.check()
        self._membership.check()

    async def wait_for_workers(self) -> list[WorkerInfo]:
        await self._gateway.started.wait()
        return self._gateway.workers("prefill") + self._gateway.workers("decode")

    async def __del__(self) -> None:
        if server := getattr(self, "_server", None):
            self._gateway.is_leaving = True
            await asyncio.sleep(self._notice_s)
            await server.stop()
        if (gateway := getattr(self, "_gateway", None)) and gateway.tracer:
            await asyncio.to_thread(gateway.tracer.close)
