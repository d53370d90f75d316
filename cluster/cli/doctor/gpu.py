"""Whether PyTorch can use the GPUs that the driver has."""

import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterator

import torch

from cluster.cli.doctor.finding import Finding, Level

OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version
_ON_CPU = "Workers will run on the CPU, and need no FlashInfer."


def check() -> Iterator[Finding]:
    level, text, remedy = _usable() if torch.cuda.is_available() else _unusable()
    yield Finding(level, "GPU", text, remedy)


def _usable() -> tuple[Level, str, str]:
    names = Counter(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    found = ", ".join(f"{count} x {name}" for name, count in names.items())
    build = f"PyTorch {torch.__version__} for CUDA {torch.version.cuda}"
    try:
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        remedy = "Free the GPU if it is full; if not, install a PyTorch that is built for it."
        return "fail", f"{build} cannot compute on {found}: {error}", remedy
    driver, _ = _ask_driver()
    return "ok", f"{found}, driver {driver or 'unknown'}, {build}", ""


def _unusable() -> tuple[Level, str, str]:
    driver, complaint = _ask_driver()
    if complaint:
        remedy = "If there is a GPU, reinstall its driver or reboot; give a container `--gpus all`."
        return "warn", f"nvidia-smi says: {complaint} {_ON_CPU}", remedy
    if not driver:
        return "note", f"None, or no NVIDIA driver. {_ON_CPU}", ""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible == "":
        return "note", f"CUDA_VISIBLE_DEVICES hides them all. {_ON_CPU}", "Unset it to use them."
    # Ray counts GPUs as nvidia-smi does, and would give each worker one that it cannot use.
    cuda = torch.version.cuda
    oldest = OLDEST_DRIVERS.get(str(cuda).partition(".")[0], 0)
    if cuda is None:
        cause, remedy = "is built without CUDA", "Install a CUDA build of PyTorch"
    elif int(driver.partition(".")[0]) < oldest:
        cause = f"is built for CUDA {cuda}, which driver {driver} is too old for"
        remedy = f"Install driver {oldest} or later, or a PyTorch for an older CUDA"
    elif visible is not None:
        cause, remedy = f"sees none of CUDA_VISIBLE_DEVICES={visible}", "Correct it or unset it"
    else:
        cause = "cannot start CUDA"
        remedy = "See that /dev/nvidia-uvm exists and that any Fabric Manager runs"
    text = f"nvidia-smi sees a GPU, but PyTorch {torch.__version__} {cause}."
    return "fail", text, f"{remedy}. Until then, serve with `--device cpu`."


def _ask_driver() -> tuple[str, str]:
    """Return the driver's version and nvidia-smi's error. At most one is not empty."""
    if not shutil.which("nvidia-smi"):
        return "", ""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    run = subprocess.run(command, capture_output=True, text=True, errors="replace")
    first = (run.stdout + run.stderr).strip().partition("\n")[0]
    return ("", first or f"status {run.returncode}") if run.returncode else (first, "")
