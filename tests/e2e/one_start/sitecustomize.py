"""On PYTHONPATH, this lets the first worker start, and fails every other once that one runs."""

import os
import time

from workers.config.errors import StartupError
from workers.engine import allocator


def take_the_only_slot():
    try:
        os.mkdir(os.environ["SLOT"])
    except FileExistsError:
        from ray import serve

        def is_running():
            (application,) = serve.status().applications.values()
            return "RUNNING" in application.deployments["decode"].replica_states

        while not is_running():
            time.sleep(0.5)
        raise StartupError("the disk is full") from None


allocator.use_ipc_capable_allocator = take_the_only_slot
