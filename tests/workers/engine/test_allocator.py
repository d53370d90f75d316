"""The options of PyTorch's allocator that a worker overrides."""

import os
import subprocess
import sys

import pytest

from workers.engine.allocator import VARIABLES, use_ipc_capable_allocator

START_ACTOR = """
import os, sys
from workers.engine.actor import EngineActor
from workers.config.settings import RankResources, WorkerConfig

def report_at_import(event, arguments):
    if event == "import" and arguments[0] == "torch":
        print(os.environ["PYTORCH_ALLOC_CONF"], flush=True)
        os._exit(0)

sys.addaudithook(report_at_import)
EngineActor(WorkerConfig(model="m"), RankResources(), "decode").start()
"""


@pytest.mark.parametrize("variable", VARIABLES)
@pytest.mark.parametrize(
    ("asked", "used"),
    [
        ("expandable_segments:True", "expandable_segments:False"),
        ("backend:cudaMallocAsync", "backend:native"),
        (
            "roundup_power2_divisions:[256:1,>:4], expandable_segments : True,max_split_size_mb:64",
            "roundup_power2_divisions:[256:1,>:4], expandable_segments:False,max_split_size_mb:64",
        ),
        ("max_split_size_mb:64", "max_split_size_mb:64"),
    ],
)
def test_only_what_rules_out_cuda_ipc_is_overridden(monkeypatch, caplog, variable, asked, used):
    for other in VARIABLES:
        monkeypatch.delenv(other, raising=False)
    monkeypatch.setenv(variable, asked)
    use_ipc_capable_allocator()
    assert {name: os.environ[name] for name in VARIABLES if name in os.environ} == {variable: used}
    assert (f"{variable}={used}" in caplog.text) == (asked != used)


def test_the_actor_overrides_them_before_it_imports_pytorch():
    environment = os.environ | {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}
    command = [sys.executable, "-c", START_ACTOR]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert ended.stdout == "backend:native\n", ended.stderr
