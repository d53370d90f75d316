"""On PYTHONPATH, this keeps the machine's speed out of what a cluster's tests see."""

import os
import time

from workers.core.latency_meter import LatencyMeter
from workers.core.worker import WorkerCore

BRAKED_STEP_S = 0.05
on_step = WorkerCore.on_step


def on_braked_step(*arguments):
    on_step(*arguments)
    if os.path.exists(os.environ["BRAKE_FILE"]):
        time.sleep(BRAKED_STEP_S)


WorkerCore.on_step = on_braked_step
LatencyMeter.on_tick = lambda *_: None  # or noise could make the router shun a worker
