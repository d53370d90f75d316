"""The GPU, the versions and the settings that a run's results belong to."""

import hashlib
import importlib.metadata
import json
import math
import os
import platform
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[3]
SOURCE_FOLDERS = "workers", "kvtransfer", "cluster", "benchmarks", "tests"
PACKAGES = (
    *("torch", "triton", "transformers", "flashinfer-python", "apache-tvm-ffi"),
    *("nixl-cu12", "nixl-cu13", "numpy", "llguidance", "pytest"),
)
VARIABLE_PREFIXES = "CUDA_", "FLASHINFER_", "NCCL_", "PYTORCH_", "UCX_"
# Importing PyTorch from a cold disk is slow, and a wedged driver never answers.
MAX_PROBE_S = 120


class CannotStart(Exception):
    pass


def describe_machine(deadline_s=math.inf):
    """Asks a child process, so that this one holds no memory on the GPU."""
    timeout_s = min(MAX_PROBE_S, deadline_s - time.monotonic())
    command = [sys.executable, "-m", __name__]
    try:
        probe = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=timeout_s)
    except subprocess.TimeoutExpired:
        raise CannotStart("the time ran out before PyTorch had named the GPU") from None
    if probe.returncode:
        raise CannotStart(probe.stderr.strip())
    return json.loads(probe.stdout.splitlines()[-1])


def _probe():
    import torch

    from tests import emulated_gpu

    if is_emulated := emulated_gpu.VARIABLE in os.environ:
        emulated_gpu.install()
    elif not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU; --emulate runs the same checks on the emulated one")
    machine = {
        "device": torch.cuda.get_device_name(),
        "source": _source_digest(),
        "python": platform.python_version(),
        "system": platform.platform(),
        "cores": len(os.sched_getaffinity(0)),
        "packages": {name: _version(name) for name in PACKAGES},
        "variables": {k: v for k, v in os.environ.items() if k.startswith(VARIABLE_PREFIXES)},
    }
    if not is_emulated:
        machine |= {
            "gpus": torch.cuda.device_count(),
            "capability": torch.cuda.get_device_capability(),
            "cuda": torch.version.cuda,
            "nccl": torch.cuda.nccl.version(),
            "nvcc": _output("nvcc", "--version"),
            "nvidia-smi": _output("nvidia-smi"),
        }
    print(json.dumps(machine))


def _source_digest():
    """A card's machine may have the files without their history."""
    digest = hashlib.sha256()
    for path in sorted(path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _version(package):
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _output(*command):
    if not shutil.which(command[0]):
        return None
    run = subprocess.run(command, capture_output=True, text=True, errors="replace")
    return (run.stdout + run.stderr).splitlines()


if __name__ == "__main__":
    _probe()
