"""What a deployment refuses or reports: a taken port, a missing key, a guessed size, a failure."""

import contextlib
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import ray
from ray.serve._private.build_app import build_app

from benchmarks.server import free_port
from cluster.api.http.server import listen
from cluster.app import build
from cluster.config.settings import parse_config
from cluster.serve.descendants import Descendants
from cluster.serve.exposure import Exposure, check_may_lack_key
from cluster.serve.ports import SharedPort, reserve_port
from cluster.serve.progress import StartWatcher
from tests.support.commands import assert_refused, run_baton
from workers.config.errors import StartupError

HOST = "127.0.0.1"


def test_only_one_applications_ingresses_share_a_port():
    port = free_port()
    first, second = SharedPort(HOST, port, "ours"), SharedPort(HOST, port, "ours")
    first.close()
    with pytest.raises(StartupError, match="in use"):
        SharedPort(HOST, port, "theirs")
    SharedPort(HOST, port, "ours").close()  # a replacement
    SharedPort("127.0.0.2", port, "theirs").close()
    second.close()
    SharedPort(HOST, port, "theirs").close()


def test_another_programs_shared_port_is_not_joined():
    with (
        listen(HOST, port := free_port(), shared=True),
        pytest.raises(StartupError, match="in use"),
    ):
        SharedPort(HOST, port, "ours")


def test_of_servers_that_start_at_once_exactly_one_gets_the_port():
    owners = ["a", "b", "c"] * 2
    barrier = threading.Barrier(len(owners))

    def start(owner, port):
        barrier.wait()
        with contextlib.suppress(StartupError):
            return owner, SharedPort(HOST, port, owner)

    with ThreadPoolExecutor(len(owners)) as pool:
        for _ in range(10):
            results = list(pool.map(start, owners, [free_port()] * len(owners)))
            (first, one), (second, other) = filter(None, results)
            one.close(), other.close()
            assert first == second


def test_a_second_command_is_refused_while_the_first_still_loads(capsys):
    with reserve_port(HOST, port := free_port()):
        ended = run_baton(capsys, "serve", "./model", "--ingress=2", f"--port={port}")
    assert_refused(ended, "in use by another server")


@pytest.mark.parametrize(
    ("args", "serve_host", "door"),
    [
        ({"host": "0.0.0.0", "port": 8000}, None, "it listens on 0.0.0.0"),
        ({"host": "::", "port": 8000}, HOST, "it listens on ::"),
        ({"port": 8000}, "0.0.0.0", "Serve takes requests on 0.0.0.0"),
        ({}, "0.0.0.0", "Serve takes requests on 0.0.0.0"),
        ({"host": "0.0.0.0"}, HOST, None),  # with no port, it does not listen
        ({"port": 8000}, None, None),
        ({"host": "0.0.0.0", "port": 8000, "allow_no_api_key": "true"}, "0.0.0.0", None),
    ],
)
def test_an_ingress_with_no_key_starts_only_on_loopback_or_if_told_to(
    monkeypatch, args, serve_host, door
):
    monkeypatch.delenv("BATON_API_KEY", raising=False)
    app = build({"model": "m", "prefill_gpus": 1, "decode_gpus": 1} | args)
    config, exposure, *_ = app._bound_deployment.init_args
    refusal = pytest.raises(StartupError, match=f"{door}.*BATON_API_KEY.*allow_no_api_key")
    with refusal if door else contextlib.nullcontext():
        check_may_lack_key(config, exposure, lambda: serve_host)


def test_baton_serve_still_listens_where_it_is_told_to():
    config = parse_config({"model": "m", "host": "0.0.0.0"})
    exposure = Exposure("own", is_launched=True)
    assert check_may_lack_key(config, exposure, lambda: "0.0.0.0") is None  # others' proxy


@pytest.fixture
def join(monkeypatch):
    """Pretends to connect to a cluster with these nodes, as a driver or as Serve's build task."""

    def connect(*nodes, mode=ray.SCRIPT_MODE):
        monkeypatch.setattr("ray.is_initialized", lambda: True)
        monkeypatch.setattr("ray.nodes", lambda: [{"Alive": True, "Resources": n} for n in nodes])
        monkeypatch.setattr("cluster.serve.nodes.global_worker", SimpleNamespace(mode=mode))
        monkeypatch.setattr("cluster.app.overridden_deployments", lambda _: set())

    return connect


def bundles(app):
    deployments = build_app(app, name="baton").deployments
    return {d.name: d.init_args[-1].bundles for d in deployments if d.name != "ingress"}


@pytest.mark.parametrize(
    ("client_gpus", "node", "expected"),
    [
        (0, {"CPU": 64, "GPU": 8}, {"prefill": [{"GPU": 1}], "decode": [{"GPU": 1}]}),
        (1, {"CPU": 64, "GPU": 8}, {"prefill": [{"GPU": 1}], "decode": [{"GPU": 1}]}),
        (8, {"CPU": 64, "GPU": 1}, {"decode": [{"GPU": 1}]}),
        (1, {"CPU": 998}, {"prefill": [{"CPU": 499}], "decode": [{"CPU": 499}]}),
    ],
)
def test_serve_run_sizes_workers_from_the_cluster_that_it_then_joins(
    monkeypatch, join, client_gpus, node, expected
):
    monkeypatch.setattr("torch.cuda.device_count", lambda: client_gpus)
    app = build({"model": "m"})
    join(node)
    assert bundles(app) == expected


@pytest.mark.parametrize(
    ("node", "args", "keys"),
    [
        ({"CPU": 8}, {}, "`device` to cuda.*or set prefill_gpus and decode_gpus$"),
        ({"CPU": 8}, {"prefill": 0, "decode_cpus": 4}, "`device` to cuda.*or set decode_gpus$"),
        ({"GPU": 1}, {"prefill": 2, "decode": 6}, "prefill_gpus and decode_gpus: to 1.* 0.125,"),
        ({"GPU": 1}, {"prefill": 1, "device": "cuda"}, "prefill_gpus and decode_gpus"),
        ({}, {"device": "cpu"}, "prefill_cpus and decode_cpus"),
        ({"CPU": 2}, {"device": "cpu", "decode": 7}, "prefill_cpus and decode_cpus: to 1.* 0.25,"),
    ],
)
def test_a_serve_config_does_not_settle_for_the_nodes_that_came_first(join, node, args, keys):
    join(node, mode=ray.WORKER_MODE)
    with pytest.raises(StartupError, match=keys):
        build({"model": "m"} | args)


@pytest.mark.parametrize(
    ("node", "args", "roles", "bundle"),
    [
        ({"CPU": 8}, {"device": "cuda"}, 2, {"GPU": 1}),
        ({"CPU": 8}, {"device": "cpu"}, 2, {"CPU": 4}),
        ({"CPU": 2}, {"device": "cpu"}, 2, {"CPU": 1}),
        ({"CPU": 1}, {"device": "cpu", "prefill_cpus": 0.5, "decode_cpus": 0.5}, 2, {"CPU": 0.5}),
        ({"GPU": 1}, {}, 1, {"GPU": 1}),
        ({"GPU": 1}, {"prefill_gpus": 0.5, "decode_gpus": 0.5}, 2, {"GPU": 0.5}),
        ({"GPU": 8}, {"prefill": 2, "decode": 6}, 2, {"GPU": 1}),
    ],
)
def test_a_serve_config_whose_size_is_known_is_built(join, node, args, roles, bundle):
    join(node, mode=ray.WORKER_MODE)
    assert list(bundles(build({"model": "m"} | args)).values()) == [[bundle]] * roles


def failing(status, pid):
    """Serve's status when one decode worker runs, and another has just failed."""
    message = (
        "A replica failed to start with exception. Retrying. Error:\n"
        f"ray::ServeReplica.initialize_and_get_metadata() (pid={pid})\n"
        "RuntimeError: Traceback (most recent call last):\n"
        "workers.config.errors.StartupError: the disk is full"
    )
    decode = SimpleNamespace(status="UPDATING", message=message, replica_states={"RUNNING": 1})
    return SimpleNamespace(status=status, deployments={"decode": decode})


def test_a_worker_that_keeps_failing_beside_others_ends_the_start(capsys):
    watcher = StartWatcher()
    for _ in range(3):
        assert not watcher.is_running(failing("DEPLOYING", pid=1))
    assert capsys.readouterr().err == "A replica of decode failed to start: the disk is full\n"
    with pytest.raises(StartupError, match=r"^the disk is full$"):
        watcher.is_running(failing("DEPLOYING", pid=2))


def test_a_replacement_that_keeps_failing_is_reported_once(capsys):
    watcher = StartWatcher()
    for pid in range(5):
        watcher.report(failing("UNHEALTHY", pid))
    assert capsys.readouterr().err == "A replica of decode failed to start: the disk is full\n"


def test_a_replacement_that_is_long_in_coming_is_reported_once(capsys):
    def report(status, at_s):
        clock.now_s = at_s
        message = "A replica's health check failed."
        decode = SimpleNamespace(status=status, message=message, replica_states={"STARTING": 1})
        watcher.report(SimpleNamespace(status=status, deployments={"decode": decode}))
        return capsys.readouterr().err

    clock = SimpleNamespace(now_s=0)
    watcher = StartWatcher(lambda: clock.now_s)
    assert report("UNHEALTHY", 0) == report("HEALTHY", 20) == report("UNHEALTHY", 40) == ""
    assert "decode was lost" in report("UNHEALTHY", 70)
    assert report("UNHEALTHY", 100) == ""


def test_a_process_whose_parent_has_died_is_still_killed():
    script = "sh -c 'sleep 600 & echo $$ $!; wait'; echo orphaned; exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["sh", "-c", script], **pipes) as root:
        parent, child = (psutil.Process(int(pid)) for pid in root.stdout.readline().split())
        descendants = Descendants(psutil.Process(root.pid))
        descendants.record()
        parent.kill()
        assert root.stdout.readline() == "orphaned\n"
        descendants.record()
        descendants.kill()
        with contextlib.suppress(psutil.NoSuchProcess):
            assert child.status() == psutil.STATUS_ZOMBIE
