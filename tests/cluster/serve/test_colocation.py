"""The default of one colocated worker where the GPUs hold no second, by every way in."""

import contextlib
import pickle
from types import SimpleNamespace

import pytest

from cluster import app
from cluster.cli import serve as serve_command
from cluster.cli.main import read_arguments
from cluster.config.settings import parse_config
from cluster.serve import overrides
from cluster.serve.colocation import colocates_by_default
from cluster.serve.preflight import Prepared, prepare
from workers.config.errors import StartupError

WHOLE_GPU, HALF_GPU = [{"GPU": 1}], [{"GPU": 0.5}]


def nodes_with(*gpus):
    return [{"CPU": 8, "GPU": count} if count else {"CPU": 8} for count in gpus]


def bundles_of(application):
    """Each worker deployment's bundles, by its name."""
    workers = [bound._bound_deployment for bound in application._bound_deployment.init_args[2:]]
    return {worker.name: worker.init_args[-1].bundles for worker in workers}


@pytest.fixture
def join(monkeypatch):
    """Pretends to be connected to a Ray cluster whose nodes have these counts of GPUs."""

    def connect(*gpus, serve_configs=()):
        nodes = [{"Alive": True, "Resources": node} for node in nodes_with(*gpus)]
        nodes.append({"Alive": False, "Resources": {"CPU": 8, "GPU": 8}})
        applications = {str(i): {"deployed_app_config": c} for i, c in enumerate(serve_configs)}
        client = SimpleNamespace(get_serve_details=lambda: {"applications": applications})
        monkeypatch.setattr("ray.is_initialized", lambda: True)
        monkeypatch.setattr("ray.nodes", lambda: nodes)
        monkeypatch.setattr(
            overrides, "_get_global_client", lambda **_: client if applications else None
        )

    return connect


@pytest.mark.parametrize(
    ("gpus", "settings", "expected"),
    [
        ([1], {}, True),
        ([0, 1], {"device": "cuda"}, True),
        ([1], {"prefill": None, "decode": None}, True),
        ([1], {"disaggregate": "never", "adaptive_roles": False}, True),
        ([2], {"tensor_parallel": 2}, True),
        ([3], {"tensor_parallel": 2}, True),
        ([3, 1], {"tensor_parallel": 2}, True),
        ([2], {"decode_tensor_parallel": 2}, True),
        ([3], {"decode_tensor_parallel": 2}, False),
        ([2], {}, False),
        ([1, 1], {}, False),
        ([2, 2], {"tensor_parallel": 2}, False),
        ([1, 1], {"tensor_parallel": 2}, False),
        ([0], {}, False),
        ([0], {"device": "cuda"}, False),
    ],
)
def test_the_default_needs_gpus_for_exactly_one_worker(gpus, settings, expected):
    config = parse_config({"model": "m"} | settings)
    assert colocates_by_default(config, lambda: nodes_with(*gpus)) is expected


@pytest.mark.parametrize(
    "flags",
    [
        "--device cpu",
        "--prefill 1",
        "--prefill 0",
        "--decode 1",
        "--max-prefill 2",
        "--max-decode 2",
        "--disaggregate always",
        "--adaptive-roles --ttft-target-s 1 --tbt-target-s 1",
        "--target-queued-tokens 8192",
        "--prefill-tensor-parallel 1",
        "--prefill-gpus 0.3 --decode-gpus 0.7",
        "--prefill-cpus 1 --decode-cpus 1",
        "--prefill-resource fast",
    ],
)
def test_a_command_that_chooses_its_workers_is_left_alone(flags):
    assert not colocates_by_default(read_arguments(["serve", "m", *flags.split()]), pytest.fail)


@pytest.mark.parametrize(("written", "expected"), [("", True), ("prefill: 1", False)])
def test_the_preflight_passes_on_whether_a_count_was_given(
    monkeypatch, tiny, tmp_path, written, expected
):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    (tmp_path / "c.yaml").write_text(written)
    config = read_arguments(["serve", tiny("llama"), "--config", str(tmp_path / "c.yaml")])
    prepared = pickle.loads(pickle.dumps(prepare(config)))
    assert colocates_by_default(prepared.config, lambda: nodes_with(1)) is expected


def test_the_preflight_finds_room_for_one_tensor_parallel_worker_unless_two_are_asked_for(
    monkeypatch, tiny
):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    settings = {"model": tiny("llama"), "tensor_parallel": 2}
    assert prepare(parse_config(settings)).config.tensor_parallel == 2
    with pytest.raises(StartupError, match="would need 4 GPUs, and this machine has 2"):
        prepare(parse_config(settings | {"prefill": 1}))


@pytest.mark.parametrize(
    ("gpus", "flags", "prefill", "advice"),
    [
        (1, "", 0, "give --prefill 1."),
        (1, "--address auto", 0, "give --prefill 1."),
        (2, "--tensor-parallel 2", 0, "a lower --tensor-parallel"),
        (1, "--prefill 1", 1, None),
        (1, "--prefill 0", 0, None),
        (2, "--address auto", 1, None),
    ],
)
def test_baton_serve_says_what_it_deploys(monkeypatch, capsys, join, gpus, flags, prefill, advice):
    join(gpus)
    deployed = []

    def deploy(config, name):
        deployed.append(config.prefill)
        return []

    monkeypatch.setattr(serve_command, "_deploy", deploy)
    monkeypatch.setattr(serve_command, "embedded_ray", contextlib.nullcontext)
    monkeypatch.setattr(serve_command, "_joined_ray", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(serve_command, "stop_on_signals", lambda: None)
    monkeypatch.setattr("ray.serve.status", lambda: SimpleNamespace(applications={}))
    with pytest.raises(StartupError, match="is gone"):
        serve_command.launch(Prepared(read_arguments(["serve", "m", *flags.split()]), True, True))
    output = capsys.readouterr().out
    assert deployed == [prefill]
    assert f"Starting {prefill} prefill and 1 decode workers" in output
    assert advice in output if advice else "colocated" not in output


def test_build_gives_the_one_worker_the_whole_gpu(join):
    join(0, 1)
    assert bundles_of(app.build({"model": "m"})) == {"decode": WHOLE_GPU}
    split = app.build({"model": "m", "prefill": 1})
    assert bundles_of(split) == {"prefill": HALF_GPU, "decode": HALF_GPU}


def test_serve_run_counts_this_machines_gpus_before_it_connects(monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    assert bundles_of(app.build({"model": "m"})) == {"decode": WHOLE_GPU}


@pytest.mark.parametrize(
    ("model", "named", "expected"),
    [
        ("m", "prefill", ["prefill", "decode"]),
        ("m", "decode", ["prefill", "decode"]),
        ("m", "ingress", ["decode"]),
        ("another", "prefill", ["decode"]),
    ],
)
def test_a_serve_config_that_names_a_roles_deployment_still_splits(join, model, named, expected):
    config = {"args": {"model": model}, "deployments": [{"name": named, "num_replicas": 1}]}
    join(1, serve_configs=[None, {"args": {"model": "m"}}, config])
    assert list(bundles_of(app.build({"model": "m"}))) == expected
