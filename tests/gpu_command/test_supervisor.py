"""`python -m tests.gpu` on groups that pass, fail, crash and hang, each in a real process."""

import json
import math
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from tests.gpu.command.groups import GROUPS, TESTS, Group
from tests.gpu.command.journal import Journal
from tests.gpu.command.machine import ROOT, CannotStart
from tests.gpu.command.report import write_report
from tests.gpu.command.supervisor import Supervisor
from tests.support.api import wait_until

HEADER = """
import os, pathlib, signal, subprocess, sys, time, types, pytest
HERE = pathlib.Path(__file__).parent
@pytest.fixture(autouse=True)
def note_run(request):
    with (HERE / "ran").open("a") as file:
        print(request.node.name, file=file)
"""


class Folder:
    def __init__(self, root):
        self.root, self.journal = root, Journal(root / "out")
        self.groups = [Group("list", "list", str(root))]

    def add(self, name, source, **options):
        (path := self.root / f"test_{name}.py").write_text(HEADER + source)
        self.groups.append(Group(name, "checks", str(path), **options))

    def run(self, deadline_s=math.inf):
        self.journal.begin_run({"device": "a card", "source": "abc"})
        Supervisor(self.groups, self.journal, lambda: None).run(deadline_s)
        write_report(self.groups, self.journal)
        self.report = json.loads((self.root / "out" / "report.json").read_text())
        self.summary = (self.root / "out" / "summary.md").read_text()
        return tuple(self.report[count] for count in ("passed", "failed", "not_run"))

    def take_ran(self):
        names = (path := self.root / "ran").read_text().split()
        path.write_text("")
        return names


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def test_every_file_of_checks_is_a_group():
    targets = {group.target for group in GROUPS if group.kind == "checks"}
    assert targets == set(map(str, TESTS.glob("test_*.py")))


def test_a_second_run_runs_what_is_new_and_then_what_failed(folder):
    folder.add(
        "a",
        "def test_good(): pass\n"
        "def test_bad(): print('a clue'); assert (HERE / 'mended').exists()\n"
        "def test_hardware(): pytest.skip('needs 2 cards')\n",
    )
    assert folder.run() == (1, 1, 1)
    assert all(words in folder.summary for words in ("a clue", "'mended'", "1: needs 2 cards"))
    folder.take_ran()
    (folder.root / "mended").touch()
    with (folder.root / "out" / "journal.jsonl").open("a") as journal:
        journal.write('\n{"event": "cut sho')
    folder.add("b", "def test_new(): pass\n", needs_whole_gpu=True)
    assert folder.run() == (3, 0, 1) and folder.take_ran() == ["test_new", "test_bad"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("os.kill(os.getpid(), signal.SIGSEGV)", "Segmentation fault"),
        ("os._exit(0)", "ended early"),
        ("sys.modules['torch'] = BROKEN_TORCH", "CUDA says: an illegal memory access"),
    ],
)
def test_a_crash_costs_its_case_and_the_rest_of_its_group_runs_last(folder, fault, words):
    broken = (
        "def synchronize(): raise RuntimeError('an illegal memory access')\n"
        "cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)\n"
        "BROKEN_TORCH = types.SimpleNamespace(cuda=cuda)\n"
    )
    crashing = f"{broken}def test_crash(): {fault}\ndef test_after(): pass\n"
    folder.add("a", crashing, needs_whole_gpu=True)
    folder.add("b", "def test_other(): pass\n", needs_whole_gpu=True)
    assert folder.run() == (2, 1, 0) and words in folder.summary
    assert folder.take_ran() == ["test_crash", "test_other", "test_after"]


def test_a_process_that_a_check_starts_finds_baton_where_it_is_not_installed(folder):
    isolated = "[sys.executable, '-S', '-P', '-c', 'import workers']"
    folder.add("a", f"def test_import(): subprocess.run({isolated}, check=True)\n")
    assert folder.run() == (1, 0, 0)


def test_a_group_that_cannot_be_imported_fails_with_the_cause(folder):
    folder.add("a", "import no_such_library\n")
    folder.add("b", "def test_other(): pass\n")
    assert folder.run() == (1, 1, 0) and "No module named 'no_such_library'" in folder.summary


HANG = """
def test_first(): pass
def test_hang():
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    (HERE / "pid.partial").write_text(str(child.pid))
    (HERE / "pid.partial").rename(HERE / "pid")
    time.sleep(600)
def test_last(): pass
"""


def assert_hang_is_gone(folder):
    def is_gone():
        try:
            return psutil.Process(int((folder.root / "pid").read_text())).status() == "zombie"
        except psutil.NoSuchProcess:
            return True

    wait_until(is_gone)


def test_a_hang_is_ended_with_its_stack(folder, monkeypatch):
    # The listing may still be running when the clock jumps, and must not be taken for a hang.
    folder.groups[0] = folder.groups[0]._replace(max_silence_s=math.inf)
    folder.add("a", HANG, max_silence_s=1000)
    now, hangs = time.time, folder.root / "pid"

    def clock():
        is_hanging = folder.journal.read().running.get("a", "").endswith("hang") and hangs.exists()
        return now() + 2000 * is_hanging

    monkeypatch.setattr("tests.gpu.command.supervisor.time", _time_with(time=clock))
    assert folder.run() == (2, 1, 0)
    assert "It hung" in folder.summary and "in test_hang" in folder.summary
    assert_hang_is_gone(folder)


def test_at_the_limit_it_stops_and_counts_the_rest_as_not_run(folder, monkeypatch):
    folder.add("a", HANG, needs_whole_gpu=True)
    folder.add("b", "def test_one(): pass\ndef test_two(): pass\n")

    def clock():
        return 2 if (folder.root / "pid").exists() and "b" in folder.journal.read().listed else 0

    monkeypatch.setattr("tests.gpu.command.supervisor.time", _time_with(monotonic=clock))
    assert folder.run(deadline_s=1) == (1, 0, 4) and not folder.report["complete"]
    assert_hang_is_gone(folder)


def _time_with(**clocks):
    return SimpleNamespace(**vars(time) | clocks)


def test_results_of_two_devices_are_not_mixed(folder):
    folder.run()
    with pytest.raises(CannotStart, match="has the results of 'a card'"):
        folder.journal.begin_run({"device": "emulated", "source": "abc"})


def test_nothing_in_it_needs_ray_or_an_http_stack():
    absent = "ray", "starlette", "uvicorn", "aiohttp", "prometheus_client", "opentelemetry"
    script = f"""
import sys, pytest
sys.modules.update(dict.fromkeys({absent}))
import benchmarks.device.plans, tests.gpu.__main__, tests.gpu.benches, tests.gpu.command.child
sys.exit(pytest.main(["tests/gpu", "--collect-only", "-qq", "-p", "no:schemathesis"]))
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
