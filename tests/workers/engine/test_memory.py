"""What a CPU worker finds of the host's memory, and of its own use."""

import gc
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.support.files import write_files
from workers.config.errors import StartupError
from workers.config.settings import RankResources, WorkerConfig
from workers.engine.memory import CpuMemory, available_host_bytes
from workers.engine.startup import load_rank
from workers.system import cgroups

GIB = 1 << 30


def leave_nothing():
    return None


def leave_garbage():
    cycle = [torch.ones(32 << 20)]
    cycle.append(cycle)


def leave_a_hole_in_the_heap():
    """Small allocations come from the heap, which cannot shrink past the last."""
    return [bytearray(b"x") * (64 << 10) for _ in range(5000)][-1]


@pytest.mark.parametrize("earlier_work", [leave_nothing, leave_garbage, leave_a_hole_in_the_heap])
def test_a_peak_is_seen_after_it_has_passed(earlier_work):
    def work():
        gc.collect()  # as any allocation may
        torch.ones(64 << 20).sum()

    _kept = earlier_work()
    assert CpuMemory(1, 1).peak_bytes(work) > 200 << 20


def cgroup_2(limit, folder="."):
    """2 GiB of its 3 in use cannot be reclaimed."""
    statistics = f"file {2 * GIB}\nshmem {GIB}\ninactive_file {GIB - 5}\nactive_file 5"
    files = {"max": limit, "current": 3 * GIB, "stat": statistics}
    return {f"{folder}/memory.{name}": text for name, text in files.items()}


def cgroup_1(limit):
    statistics = f"inactive_file 7\ntotal_inactive_file {GIB - 5}\ntotal_active_file 5"
    files = {"limit_in_bytes": limit, "usage_in_bytes": 3 * GIB, "stat": statistics}
    return {f"memory/memory.{name}": text for name, text in files.items()}


@pytest.fixture
def enter_container(tmp_path, monkeypatch):
    """On a machine with 100 GiB available."""

    def enter(memberships, files):
        texts = files | {"memberships": memberships}
        write_files(tmp_path, {name: f"{text}\n" for name, text in texts.items()})
        monkeypatch.setattr(cgroups, "MOUNTS", tmp_path)
        monkeypatch.setattr(cgroups, "MEMBERSHIPS", tmp_path / "memberships")
        machine = SimpleNamespace(total=128 * GIB, available=100 * GIB)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)

    return enter


@pytest.mark.parametrize(
    ("memberships", "files", "gib"),
    [
        ("0::/", cgroup_2(4 * GIB), 2),
        ("0::/", cgroup_2(GIB), 0),
        ("0::/", cgroup_2("max"), 100),
        ("0::/pod/own", cgroup_2(4 * GIB, "pod/own") | cgroup_2(9 * GIB, "pod"), 2),
        ("0::/pod/own", cgroup_2("max", "pod/own") | cgroup_2(9 * GIB, "pod"), 7),
        ("5:cpu:/\n4:memory:/mounted/as/the/root\n0::/", cgroup_1(4 * GIB), 2),
        ("4:memory:/", cgroup_1(2**63 - 4096), 100),
        ("0::/", {}, 100),
    ],
)
def test_a_container_has_what_its_tightest_limit_leaves(enter_container, memberships, files, gib):
    enter_container(memberships, files)
    assert available_host_bytes() == gib * GIB


@pytest.mark.parametrize(
    ("left_bytes", "settings", "refusal"),
    [
        (1000, {}, "the weights need"),
        (GIB, {"kv_cache_tokens": 1 << 20}, "kv_cache_tokens of 1048576 needs .* leave 0.90 GiB"),
        (
            10 * GIB,
            {"kv_cache_tokens": 1 << 20, "host_cache_gib": 6},
            "host_cache_gib is 6, and the host has 5.0 GiB free beside 4.00 GiB of pools",
        ),
    ],
)
def test_what_would_pass_its_limit_is_refused(enter_container, tiny, left_bytes, settings, refusal):
    config = WorkerConfig(model=tiny("neo-24"), device="cpu", dtype="float32", **settings)
    enter_container("0::/", cgroup_2(2 * GIB + left_bytes))
    with pytest.raises(StartupError, match=refusal):
        load_rank(config, RankResources())
