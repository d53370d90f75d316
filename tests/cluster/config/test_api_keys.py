"""Several API keys, from flags, files and either variable."""

import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from starlette.testclient import TestClient

from cluster.api.http.auth import RequireKey
from cluster.api.protocol.errors import ApiError
from cluster.app import application
from cluster.cli.main import read_arguments
from cluster.config.api_keys import API_KEY_VARIABLES, read_api_key, read_api_keys
from cluster.config.settings import parse_config
from tests.support.commands import run_baton
from workers.config.errors import StartupError


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    for name in API_KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.yaml").write_text("model: written")
    (tmp_path / "keys.yaml").write_text("api-key: [old, new]")


def model_and_keys(command):
    config = read_arguments(["serve", *command.split()])
    return config.model, config.api_key.get_secret_value().split()


@pytest.mark.parametrize(
    ("command", "model", "keys"),
    [
        ("m --api-key old new", "m", ["old", "new"]),
        ("--api-key old new --model m", "m", ["old", "new"]),
        ("--api-key old m", "m", ["old"]),
        ("--api-key old new o/m --served-model-name a o/b", "o/m", ["old", "new"]),
        ("--api-key old --served-model-name a m", "m", ["old"]),
        ("m --api-key old --api-key new", "m", ["new"]),
        ("m --config keys.yaml", "m", ["old", "new"]),
        ("--config model.yaml --api-key old new", "written", ["old", "new"]),
        ("o/m --config model.yaml --api-key old a/b", "o/m", ["old", "a/b"]),
    ],
)
def test_keys_and_the_model_are_told_apart(command, model, keys):
    assert model_and_keys(command) == (model, keys)


@pytest.mark.parametrize(
    "command",
    ["--api-key k gpt2 --served-model-name a b", "--served-model-name a o/b --api-key k gpt2"],
)
def test_a_model_that_could_be_taken_for_a_key_is_refused(command):
    with pytest.raises(StartupError, match="put MODEL before the flag"):
        model_and_keys(command)


@pytest.mark.parametrize("variable", API_KEY_VARIABLES)
def test_a_variable_has_a_key_on_each_line(monkeypatch, variable):
    monkeypatch.setenv(variable, "o,ld\r\n\r\nnew\n")
    assert model_and_keys("m") == ("m", ["o,ld", "new"])
    assert read_api_key().get_secret_value() == "o,ld"
    for bad in "", "\n", "a pass phrase":
        monkeypatch.setenv(variable, bad)
        with pytest.raises(StartupError, match=f"^{variable} must be visible ASCII"):
            read_api_keys()


def test_batons_variable_wins_so_that_a_forgotten_one_admits_nobody(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "old")
    monkeypatch.setenv("BATON_API_KEY", "new")
    assert model_and_keys("m") == ("m", ["new"])


def test_an_application_built_with_vllms_variable_needs_a_key_and_stores_none(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "hunter2")
    config = parse_config({"model": "m", "prefill": 0, "device": "cpu", "decode_cpus": 1})
    stored, exposure, _ = application(config)._bound_deployment.init_args
    assert exposure.needs_key and stored.api_key is None


@pytest.mark.parametrize("keys", [[], [""], ["old", ""], ["old", 5], {"a": "old"}])
def test_a_list_with_a_missing_key_does_not_open_the_api(keys):
    with pytest.raises(StartupError, match=r"^api_key must be"):
        parse_config({"model": "m", "api_key": keys})


@pytest.mark.parametrize(
    "command",
    [
        "serve m --api-keys hunter2",
        "serve m --apikey=hunter2",
        "serve m --api-key=old hunter2",
        "serve m --api-key old -hunter2",
        "serve m --api-key hunter2é",
        "serve m --hf-token hunter2",
        "serve --config model.yaml --api-key old hunter2/base64",
        "run-batch -i in -o out --url URL --api-key old -hunter2",
        "status --api-keys hunter2",
        "bench URL --api-key old hunter2",
    ],
)
def test_no_refusal_repeats_a_key(capsys, command):
    ended = run_baton(capsys, *command.split())
    assert ended.status.startswith("baton: error") and "hunter2" not in str(ended)


def test_each_key_opens_the_api_and_nothing_else_does():
    app = Starlette(routes=[Route("/", lambda _: Response())])
    client = TestClient(RequireKey(app, read_api_keys(["old", "new"])))
    for token in "old", "new":
        assert client.get("/", headers={"Authorization": f"Bearer {token}"}).status_code == 200
    for token in "", "ol", "oldnew", "old new", "old\nnew":
        with pytest.raises(ApiError, match="missing or wrong"):
            client.get("/", headers={"Authorization": f"Bearer {token}"})
