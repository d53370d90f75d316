"""`baton doctor`, with real transfers. What it says of GPUs and RDMA is tried on stand-ins."""

import json
import os
import resource
from unittest import mock

import pytest
import torch

from cluster.cli.doctor import command, gpu, kernels, obstacles
from cluster.cli.doctor.child_process import run_in_child
from cluster.cli.doctor.command import CPU_TRANSFER, Check, run_check
from cluster.cli.doctor.finding import Finding
from tests.support.commands import run_baton
from tests.support.files import write_files


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        for name in "UCX_TLS", "UCX_NET_DEVICES", "CUDA_VISIBLE_DEVICES":
            os.environ.pop(name, None)
        yield


def test_it_finds_a_slow_transport_and_a_missing_compiler_and_names_their_cures(capsys):
    os.environ.update(UCX_TLS="tcp", CC="no-such-cc", CUDA_VISIBLE_DEVICES="")
    ended = run_baton(capsys, "doctor", "--json")
    found = {finding["subject"]: Finding(**finding) for finding in json.loads(ended.out)}
    assert ended.status == 0 and (found["GPU"].level, found["NIXL"].level) == ("note", "ok")
    assert {found[name].level for name in ("CPU transfer", "UCX", "C compiler")} == {"warn"}
    assert "GB/s between two processes, by tcp" in found["CPU transfer"].text
    assert found["UCX"].remedy == "Unset it, or let it allow sm."
    assert "no-such-cc" in found["C compiler"].text and "gcc" in found["C compiler"].remedy


@pytest.mark.parametrize("transports", ["rc,cuda_copy,cuda_ipc,sm,self", "^tcp"])
def test_the_transfer_stays_on_loopback_where_ucx_is_set_up_for_rdma(transports):
    os.environ.update(UCX_TLS=transports, UCX_NET_DEVICES="absent_0:1")
    _, transfer = run_check(CPU_TRANSFER)
    assert transfer.level == "ok" and transfer.text.endswith("by shared memory.")


def test_a_pytorch_after_which_nixl_cannot_load_is_found(tmp_path):
    clash = (
        "import signal, sys\n"
        "sys.addaudithook(lambda e, a: e == 'import' and 'nixl' in a[0] and signal.raise_signal(9))"
    )
    write_files(tmp_path, {"torch.py": clash})
    os.environ["PYTHONPATH"] = str(tmp_path)
    *_, transfer = run_check(CPU_TRANSFER)
    assert (transfer.level, transfer.text) == ("fail", "The check crashed (Killed)")
    assert "conda-forge's PyTorch" in transfer.remedy


def test_a_check_that_crashes_or_hangs_is_reported():
    assert run_in_child("signal:raise_signal", 9) == ([], "crashed (Killed)")
    assert run_in_child("signal:pause", timeout_s=0.1) == ([], "gave no answer in 0.1 s")
    (failed,) = run_check(Check("Thing", "absent:check", "Mend it."))
    assert (failed.level, failed.remedy) == ("fail", "Mend it.")
    assert "No module named 'cluster.cli.doctor.absent'" in failed.text


@pytest.mark.parametrize(
    ("levels", "status", "verdict"),
    [
        ({"GPU": "note"}, 0, "Baton can serve here."),
        ({"GPU": "note", "FlashInfer": "fail"}, 0, "Baton can serve here."),
        ({"GPU": "note", "CPU transfer": "fail"}, 1, "Baton cannot serve here"),
        ({"CPU transfer": "fail"}, 0, "but see the warnings"),
        ({"FlashInfer": "fail"}, 1, "Baton cannot serve here"),
    ],
)
def test_the_verdict_is_about_the_device_that_would_serve(capsys, levels, status, verdict):
    def find(check):
        return [Finding(levels.get(check.subject, "ok"), check.subject, "\x1b[2J", "Mend it.")]

    with mock.patch.object(command, "run_check", find):
        ended = run_baton(capsys, "doctor")
    assert ended.status == status and verdict in ended.out.splitlines()[-1]
    assert "-> Mend it." in ended.out and "\x1b" not in ended.out


@pytest.mark.parametrize(
    ("nvidia_smi", "cuda", "visible", "level", "advice"),
    [
        ("echo 580.1", None, None, "fail", "a CUDA build of PyTorch"),
        ("echo 550.54.15", "13.0", None, "fail", "driver 580 or later"),
        ("echo 580.1", "13.0", "7", "fail", "Correct it"),
        ("echo 580.1", "13.0", "", "note", "Unset it"),
        ("echo 550.54.15", "12.8", None, "fail", "nvidia-uvm"),
        ("echo Failed to initialize NVML; exit 18", "13.0", None, "warn", "reinstall its driver"),
    ],
)
def test_a_gpu_that_pytorch_cannot_use_is_explained(
    tmp_path, monkeypatch, nvidia_smi, cuda, visible, level, advice
):
    write_files(tmp_path, {"nvidia-smi": f"#!/bin/sh\n{nvidia_smi}"})
    os.environ["PATH"] = str(tmp_path)
    if visible is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    (finding,) = gpu.check()
    assert finding.level == level and advice in finding.remedy


def test_flashinfer_needs_its_package_and_nvcc(tmp_path, monkeypatch):
    def nvcc():
        return next(finding for finding in kernels.check_flashinfer() if finding.subject == "nvcc")

    monkeypatch.setattr(kernels, "importlib", imports := mock.Mock())
    imports.util.find_spec = lambda name: None
    (missing,) = kernels.check_flashinfer()
    assert missing.level == "fail" and "cuda extra" in missing.remedy

    imports.util.find_spec = {"flashinfer": True}.get
    imports.import_module().__version__ = "0.7.8"
    os.environ["CUDA_HOME"] = str(tmp_path)
    assert nvcc().level == "fail" and "CUDA_HOME" in nvcc().remedy
    write_files(tmp_path, {"bin/nvcc": ""})
    assert nvcc() == Finding("ok", "nvcc", str(tmp_path / "bin/nvcc"))


PORT = "sys/class/infiniband/mlx5_0/ports/1/state"
RDMA = {PORT: "4: ACTIVE", "dev/infiniband/uverbs0": ""}


@pytest.mark.parametrize(
    ("files", "settings", "faults"),
    [
        ({}, {}, []),
        ({"proc/sys/kernel/yama/ptrace_scope": "2"}, {}, [("warn", "ptrace_scope=2")]),
        ({}, {"UCX_TLS": "^cma"}, [("warn", "rules out shared memory.")]),
        ({}, {"UCX_TLS": "tcp,sm,cuda_copy"}, [("warn", "rules out cuda ipc.")]),
        ({}, {"UCX_TLS": "rc,sm,cuda"}, [("fail", "leaves no network")]),
        ({}, {"UCX_NET_DEVICES": "eth1"}, [("fail", "names eth1")]),
        ({}, {"UCX_NET_DEVICES": "eth0,eth1"}, [("warn", "names eth1")]),
        (RDMA, {"UCX_TLS": "rc_x,sm,cuda", "UCX_NET_DEVICES": "mlx5_0:1"}, []),
        (RDMA, {"UCX_TLS": "tcp,sm,cuda"}, [("warn", "rules out rdma.")]),
        (RDMA, {"UCX_NET_DEVICES": "eth0"}, [("warn", "names no RDMA port")]),
        ({PORT: "1: DOWN"}, {}, [("warn", "No port is up")]),
        ({PORT: "4: ACTIVE"}, {}, [("warn", "uverbs")]),
    ],
)
def test_what_keeps_ucx_from_a_fast_transport_is_named(
    tmp_path, monkeypatch, files, settings, faults
):
    write_files(tmp_path, files | {"sys/class/net/eth0/mtu": "1500"})
    os.environ.update(settings)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)
    found = [f for f in obstacles.check(True, tmp_path) if f.level in ("warn", "fail")]
    for finding, (level, words) in zip(found, faults, strict=True):
        assert finding.level == level and words in finding.text and finding.remedy


def test_rdma_with_a_limit_on_locked_memory_is_warned_of(tmp_path, monkeypatch):
    write_files(tmp_path, RDMA)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    _, rdma = obstacles.check(False, tmp_path)
    assert rdma.level == "warn" and "64 KiB" in rdma.text and "ulimit -l" in rdma.remedy
