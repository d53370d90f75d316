"""A worker in a process of its own, started as the actor starts one, but without Ray."""

import threading
from concurrent.futures import Future

from workers.engine.allocator import use_ipc_capable_allocator


class WorkerProcess:
    def __init__(self, role, memory_share, settings):
        use_ipc_capable_allocator()  # before anything imports PyTorch
        from tests.gpu.device import prepare

        prepare()
        self._engine = Future()
        arguments = role, memory_share, settings
        threading.Thread(target=self._run, args=arguments, daemon=True).start()

    def info(self):
        """Waits until the worker is ready."""
        return self._engine.result().info

    def status(self):
        return self._engine.result().status

    def _run(self, role, memory_share, settings):
        try:
            from workers.config.settings import RankResources, WorkerConfig
            from workers.engine.engine import Engine
            from workers.engine.startup import load_rank

            loaded = load_rank(WorkerConfig(**settings), RankResources(memory=memory_share))
            engine = Engine(loaded, role, "127.0.0.1")
        except Exception as error:
            self._engine.set_exception(error)
        else:
            self._engine.set_result(engine)
            engine.run()
