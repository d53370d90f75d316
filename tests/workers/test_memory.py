"""What a CPU worker finds of the host's memory, and of its own use."""

import gc
from types import SimpleNamespace

import psutil
import pytest
import torch

from workers import memory
from workers.assembly import assemble
from workers.config import Share, WorkerConfig
from workers.errors import StartupError
from workers.memory import CpuMemory, available_host_bytes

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


def cgroup_2(limit, use=3 * GIB, files=GIB):
    statistics = f"file {2 * files}\nshmem {files}\ninactive_file {files - 5}\nactive_file 5\n"
    return {"memory.max": limit, "memory.current": use, "memory.stat": statistics}


def cgroup_1(limit):
    statistics = f"inactive_file 7\ntotal_inactive_file {GIB - 5}\ntotal_active_file 5\n"
    files = {"limit_in_bytes": limit, "usage_in_bytes": 3 * GIB, "stat": statistics}
    return {f"memory/memory.{name}": text for name, text in files.items()}


@pytest.fixture
def enter_container(tmp_path, monkeypatch):
    """On a machine with 100 GiB available."""

    def enter(files):
        (tmp_path / "memory").mkdir()
        for name, text in files.items():
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(memory, "CGROUP", tmp_path)
        machine = SimpleNamespace(total=128 * GIB, available=100 * GIB)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)

    return enter


@pytest.mark.parametrize(
    ("files", "gib"),
    [
        (cgroup_2(4 * GIB), 2),
        (cgroup_1(4 * GIB), 2),
        (cgroup_2(GIB), 0),
        (cgroup_2("max"), 100),
        (cgroup_1(2**63 - 4096), 100),
        ({}, 100),
    ],
)
def test_a_container_has_its_limit_less_what_cannot_be_reclaimed(enter_container, files, gib):
    enter_container(files)
    assert available_host_bytes() == gib * GIB


@pytest.mark.parametrize(
    ("left_bytes", "settings", "refusal"),
    [
        (1000, {}, "the weights need"),
        (GIB, {"kv_cache_tokens": 1 << 20}, "kv_cache_tokens of 1048576 needs .* leave 0.90 GiB"),
        (GIB, {"host_cache_gib": 2}, "host_cache_gib is 2, and the host has 1.0 GiB free"),
    ],
)
def test_what_would_pass_its_limit_is_refused(enter_container, tiny, left_bytes, settings, refusal):
    config = WorkerConfig(model=tiny("neo-24"), device="cpu", dtype="float32", **settings)
    enter_container(cgroup_2(3 * GIB + left_bytes, files=5, use=3 * GIB + 5))
    with pytest.raises(StartupError, match=refusal):
        assemble(config, Share())
