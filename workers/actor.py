"""The Ray actor around an engine. Ray finds it, watches it and asks its status; no token passes."""

import asyncio
import logging
import os
import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING

import ray

from workers.config import Share, WorkerConfig
from workers.protocol import Role, WorkerInfo, WorkerStatus

if TYPE_CHECKING:
    from workers.engine import Engine

logger = logging.getLogger(__name__)


class EngineActor:
    def __init__(self, config: WorkerConfig, share: Share, role: Role) -> None:
        self._engine: Future[Engine] = Future()
        arguments = config, share, role
        threading.Thread(target=self._run, args=arguments, name="engine", daemon=True).start()

    async def info(self) -> WorkerInfo:
        """Waits until the engine is ready, and raises whatever kept it from starting."""
        return (await asyncio.wrap_future(self._engine)).info

    async def status(self) -> WorkerStatus:
        return (await asyncio.wrap_future(self._engine)).status

    async def outlive(self) -> None:
        """Never returns, so the call fails the moment that this actor dies."""
        await asyncio.Event().wait()

    def _run(self, config: WorkerConfig, share: Share, role: Role) -> None:
        # The model loads on this thread too: a second thread would bring a second OpenMP team.
        self._engine.set_running_or_notify_cancel()
        try:
            # Imported here, so that a process which only holds a handle never loads PyTorch.
            from workers.assembly import assemble
            from workers.engine import Engine

            engine = Engine(assemble(config, share), role, ray.util.get_node_ip_address())
        except Exception as error:
            self._engine.set_exception(error)
            return
        self._engine.set_result(engine)
        try:
            engine.run()
        except BaseException:
            logger.exception("The engine failed")
        os._exit(1)  # a dead actor is noticed and replaced; one without its engine would hang
