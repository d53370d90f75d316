"""The actor around a real engine, in a process of its own and with no Ray cluster."""

import subprocess
import sys

HANG = """
import sys, threading, time
import ray
from workers.engine import watchdog
from workers.engine.actor import EngineActor
from workers.config.settings import RankResources, WorkerConfig

ray.util.get_node_ip_address = lambda: "127.0.0.1"
watchdog.CHECK_INTERVAL_S = 0.05
config = WorkerConfig(model=sys.argv[1], device="cpu", dtype="float32", kv_cache_tokens=256)
actor = EngineActor(config, RankResources(), "decode")
actor.start()
time.sleep(2 * watchdog.STALLED_CHECKS * watchdog.CHECK_INTERVAL_S)
print("outlived idleness", flush=True)
actor._engine._inbox.put(threading.Event().wait)
time.sleep(30)
"""


def test_the_process_ends_when_its_engine_hangs_but_not_while_it_is_idle(tiny):
    command = [sys.executable, "-c", HANG, tiny("neo-24")]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "outlived idleness" in ended.stdout, ended.stderr
    assert (ended.returncode, "made no progress" in ended.stderr) == (1, True)
