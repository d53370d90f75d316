"""Starting, running and stopping `baton serve`."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest

from benchmarks.server import BATON, free_port, serving
from tests.support.api import Api, cached_tokens, wait_until
from tests.support.clusters import assert_stops_and_leaves_nothing, descendants, python_path_with
from tests.support.models import prompt_of

FLAGS = "--device", "cpu", "--dtype", "float32", "--max-batch-tokens", "32"


class TestTwoWorkersOfEachRole:
    @pytest.fixture(scope="class")
    @staticmethod
    def folder(tmp_path_factory):
        folder = tmp_path_factory.mktemp("elsewhere")
        (folder / "workers.py").write_text("raise RuntimeError('not our workers')")
        (folder / "home").mkdir()
        return folder

    @pytest.fixture(scope="class")
    @staticmethod
    def server(tiny, folder):
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("RAY_", "UCX_"))
        }
        env |= {"HOME": str(folder / "home"), "CONTACT_LOG": str(folder / "contacts")}
        env["PYTHONPATH"] = python_path_with("watch")
        flags = *FLAGS, "--prefill", "2", "--decode", "2", "--disaggregate", "always"
        with (folder / "output").open("w") as output:
            options = {"cwd": folder, "env": env, "stdout": output, "start_new_session": True}
            with serving(tiny("neo-24"), *flags, **options) as server:
                yield server

    @pytest.fixture
    def api(self, server, tiny):
        return Api(server.port, tiny("neo-24"), size=4)

    def test_start_up_says_what_runs_and_its_curl_line_works(self, api, folder):
        output = wait_until(lambda: "curl" in (text := (folder / "output").read_text()) and text)
        for fact in "cpu, float32", "native attention", "NIXL", "window 24", "full attention":
            assert output.count(fact) == 4
        *_, url, _, _, _, body = shlex.split(output[output.index("curl") :])
        assert (
            api.call(url.removeprefix(f"http://127.0.0.1:{api.port}"), json.loads(body))[0] == 200
        )

    def test_all_workers_share_the_work_and_later_turns_follow_their_cache(self, api):
        prompts = [prompt_of(100, seed) for seed in range(8)]
        with ThreadPoolExecutor(8) as pool:
            for answer in pool.map(api.complete, prompts):
                api.assert_same(answer)
        assert [w["kv_bytes_sent"] + w["kv_bytes_received"] > 0 for w in api.workers()] == [
            True
        ] * 4
        for prompt in reversed(prompts):
            assert cached_tokens(api.assert_same(api.complete(prompt + prompt_of(20)))) == 96
        api.wait_until_clean()

    def test_nothing_outside_is_contacted_and_the_home_is_untouched(self, server, folder):
        log = (folder / "contacts").read_text()
        assert "default_worker.py" in log  # so Ray's own processes were watched
        assert "dashboard.py" not in log  # the one that would ask the metadata services
        assert [line for line in log.splitlines() if not line.startswith("watching")] == []
        assert list((folder / "home").iterdir()) == []

    def test_the_command_does_not_hold_pytorch(self, server):
        assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()

    def test_only_serves_own_authenticated_port_listens_beyond_loopback(self, server):
        for process in descendants(server):
            with contextlib.suppress(psutil.NoSuchProcess):  # Ray ends its idle workers
                listening = (c.laddr.ip for c in process.net_connections() if c.status == "LISTEN")
                exposed = [
                    ip for ip in listening if not ip_address(ip.removeprefix("::ffff:")).is_loopback
                ]
                assert len(exposed) <= process.name().startswith("ray::ServeRepl"), process

    def test_ctrl_c_ends_it_with_a_stream_open(self, server, api):
        body = {"prompt": [1], "n": 64, "max_tokens": 500, "ignore_eos": True, "stream": True}
        stream = api.open("/v1/completions", body).getresponse()
        assert_stops_and_leaves_nothing(
            server, lambda: os.killpg(server.process.pid, signal.SIGINT)
        )
        assert (stream.status, server.process.returncode) == (200, 0)


@pytest.mark.parametrize("moment", ["gcs_server", "ray::ServeRepl"])
def test_sigterm_ends_it_at_any_moment_of_its_start(tiny, moment):
    with serving(tiny("llama"), *FLAGS, "--prefill", "0", wait=False) as server:
        wait_until(lambda: any(name.startswith(moment) for name in process_names(server)))
        assert_stops_and_leaves_nothing(server, server.process.terminate)


def process_names(server):
    own = {process.pid for process in descendants(server)}
    return [p.info["name"] for p in psutil.process_iter(["name"]) if p.pid in own]


def error_of(*arguments):
    command = [BATON, "serve", "--port", str(free_port()), *arguments]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert run.returncode == 1
    (line,) = run.stderr.splitlines()
    assert "Traceback" not in run.stdout
    return line


def test_mistakes_get_one_line(tiny):
    assert "--prefil" in error_of(tiny("llama"), "--prefil", "2")
    assert "neither a folder nor a hub name" in error_of("./no/such/folder")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in error_of(tiny("llama"), "--port", str(taken.getsockname()[1]))


def test_a_fault_that_only_a_worker_finds_gets_one_line_too(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    shutil.copy(Path(tiny("neo-24"), "model.safetensors"), folder)
    line = error_of(str(folder), "--prefill", "0")
    assert line == "baton: error: the checkpoint has no tensor model.embed_tokens.weight"
