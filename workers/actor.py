"""The Ray actor around an engine. Ray finds it, watches it and asks its status; no token passes."""

import ctypes
import gc
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, NoReturn

import ray

from workers.config import Share, WorkerConfig
from workers.protocol import Role, WorkerInfo, WorkerStatus
from workers.watchdog import wait_for_stall

if TYPE_CHECKING:
    from workers.engine import Engine

logger = logging.getLogger(__name__)

LAST_MESSAGES_S = 0.2


class EngineActor:
    """However its engine ends, the process ends: a dead actor is noticed and replaced."""

    def __init__(self, config: WorkerConfig, share: Share, role: Role) -> None:
        self._engine: Future[Engine] = Future()
        self._drain_timeout_s = config.drain_timeout_s
        # Only an actor with no async method is built on the main thread, as this needs.
        signal.signal(signal.SIGTERM, lambda *_: self.drain())
        _start_thread(lambda: self._run(config, share, role))

    def info(self) -> WorkerInfo:
        """Waits until the engine is ready, and raises whatever kept it from starting."""
        return self._engine.result().info

    def status(self) -> WorkerStatus:
        return self._engine.result().status

    def drain(self) -> None:
        """Returns at once. The process ends when its work has, or when the time is up."""
        if not self._engine.done() or self._engine.exception():
            os._exit(0)
        self._engine.result().drain()
        threading.Timer(self._drain_timeout_s, _exit, ["The drain ran out of time"]).start()

    def _run(self, config: WorkerConfig, share: Share, role: Role) -> None:
        # The model loads on this thread too: a second thread would bring a second OpenMP team.
        try:
            # Imported here, so that a process which only holds a handle never loads PyTorch.
            gc.disable()
            from workers.assembly import assemble
            from workers.engine import Engine

            gc.freeze()  # or each full collection would stall a step to walk the libraries
            gc.enable()
            engine = Engine(assemble(config, share), role, ray.util.get_node_ip_address())
            _return_freed_memory()
        except Exception as error:
            self._engine.set_exception(error)
            return
        self._engine.set_result(engine)
        _start_thread(lambda: _exit(wait_for_stall(lambda: engine.progress)))
        try:
            engine.run()
        except BaseException:
            _exit("The engine failed", with_traceback=True)
        time.sleep(LAST_MESSAGES_S)
        os._exit(0)


def _return_freed_memory() -> None:
    """glibc keeps what was freed while the weights were loaded."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _start_thread(work: Callable[[], object]) -> None:
    threading.Thread(target=work, daemon=True).start()


def _exit(reason: str, with_traceback: bool = False) -> NoReturn:
    logger.error(reason, exc_info=with_traceback)
    os._exit(1)
