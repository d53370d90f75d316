"""The Serve replica that serves the API."""

import asyncio
import gc
from typing import Literal, NamedTuple

import ray
from ray import serve
from starlette.types import ASGIApp

from cluster.api.routes import create_app
from cluster.api.served_model import ServedModel
from cluster.api.server import HttpServer, listen
from cluster.api.tokenizer import without_torch
from cluster.config import API_KEY_VARIABLE, Config, read_api_key
from cluster.gateway import Gateway
from cluster.serve.membership import Membership
from workers.errors import StartupError
from workers.models.files import locate
from workers.protocol import WorkerInfo


class Exposure(NamedTuple):
    """How an ingress is reached, besides through Serve's proxy."""

    # A port is shared only by one application's ingresses; two servers on one would be a trap.
    port_use: Literal["own", "shared"] | None = None
    needs_key: bool = False
    notice_s: float = 0  # between failing /health and closing the port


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
        self._api = create_app(config, model, self._gateway, key)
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
