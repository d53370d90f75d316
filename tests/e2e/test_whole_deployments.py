"""Whole applications under faults at their start. They take minutes, so they run on request."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.server import BATON, free_port
from tests.e2e.test_existing_cluster import HEAD
from tests.load.deployment import is_long
from tests.support.api import Api, wait_until
from tests.support.clusters import python_path_with
from tests.support.hub import running_hub
from tests.support.models import prompt_of

pytestmark = is_long

SERVE = Path(sys.executable).with_name("serve")
MODEL = "org/model"
ARGS = {"model": MODEL, "device": "cpu", "dtype": "float32", "prefill": 0, "decode_cpus": 0.5}
OUTCOME = """
import json, time, ray
from ray import serve
ray.init()
while any(app.status == "DEPLOYING" for app in serve.status().applications.values()):
    time.sleep(0.5)
print(json.dumps({
    name: [app.status, app.message + "".join(d.message for d in app.deployments.values())]
    for name, app in serve.status().applications.items()
}))
"""


@pytest.fixture(scope="module")
def hub():
    with running_hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def env(hub, tmp_path_factory):
    home = tmp_path_factory.mktemp("cache")
    own = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(home)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HEAD], env=own, **pipes) as head:
        yield json.loads(head.stdout.readline())
        head.communicate()


@pytest.fixture
def deploy(env, tmp_path):
    """Applies a Serve config, and gives the status and the messages of each application."""

    def apply(**applications):
        common = {"import_path": "cluster.app:build"}
        listed = [
            common | {"name": name, "route_prefix": f"/{name}"} | own
            for name, own in applications.items()
        ]
        path = tmp_path / "serve.yaml"
        path.write_text(json.dumps({"proxy_location": "Disabled", "applications": listed}))
        options = {"env": env | {"BATON_API_KEY": "only-here"}, "cwd": tmp_path, "check": True}
        subprocess.run([SERVE, "run", "--non-blocking", path], **options)
        outcome = subprocess.run([sys.executable, "-c", OUTCOME], stdout=subprocess.PIPE, **options)
        return json.loads(outcome.stdout.splitlines()[-1])

    return apply


def test_a_serve_config_through_its_life(deploy, hub, tiny):
    first = hub.publish(MODEL, tiny("neo-24"))
    api = Api(free_port(), tiny("neo-24"), size=1)
    args = ARGS | {"port": api.port, "ingress": 2}

    status, message = deploy(a={"args": {"model": MODEL}})["a"]
    assert status == "DEPLOY_FAILED" and "Set `device`" in message
    status, message = deploy(a={"args": args | {"host": "0.0.0.0", "ingress": 1}})["a"]
    assert status == "DEPLOY_FAILED" and "the API has no key" in message

    outcome = deploy(a={"args": args})
    assert outcome["a"][0] == "RUNNING"
    wait_until(api.is_healthy)
    hub.publish(MODEL, tiny("llama"))
    (worker,) = api.workers()
    os.kill(worker["pid"], signal.SIGKILL)
    wait_until(lambda: [w for w in api.answering_workers() if w["pid"] != worker["pid"]], 300)
    api.assert_same(api.complete(prompt_of(40), model=MODEL))
    assert hub.downloaded_commits() == {first}

    for_other_pods = {"env_vars": {"BATON_EXPECTED_CLUSTER_SPEC": "new"}}
    outcome = deploy(
        a={"args": args | {"port": free_port()}, "runtime_env": for_other_pods},
        b={"args": args | {"ingress": 1}},
    )
    assert outcome["a"][0] == "DEPLOY_FAILED" and "Delete their RayCluster" in outcome["a"][1]
    assert outcome["b"][0] == "DEPLOY_FAILED" and "cannot listen" in outcome["b"][1]
    api.assert_same(api.complete(prompt_of(40)))


def test_serve_run_joins_the_cluster_before_it_sizes_workers(env, tiny, tmp_path):
    api = Api(free_port(), tiny("neo-24"), size=1)
    own = {name: value for name, value in env.items() if name != "RAY_ADDRESS"}
    flags = "--non-blocking", "--name=c", "--route-prefix=/c", f"--address={env['RAY_ADDRESS']}"
    args = f"model={api.model}", f"port={api.port}", "prefill=0", "decode_cpus=0.5"
    command = [SERVE, "run", *flags, "cluster.app:build", *args]
    run = subprocess.run(command, env=own, cwd=tmp_path, capture_output=True, text=True)
    assert run.stderr.index("Connected to Ray") < run.stderr.index("Each decode worker takes")
    wait_until(api.is_healthy)


def test_one_worker_that_keeps_failing_ends_baton_serve_with_its_cause(tiny, tmp_path):
    env = os.environ | {"PYTHONPATH": python_path_with("one_start"), "SLOT": str(tmp_path / "slot")}
    flags = "--device=cpu", "--prefill=0", "--decode=2", f"--port={free_port()}"
    command = [BATON, "serve", tiny("llama"), *flags]
    run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=500)
    assert run.returncode == 1
    assert run.stderr.splitlines()[-1] == "baton: error: the disk is full"
