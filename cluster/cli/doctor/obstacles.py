"""What would keep UCX from its fast transports."""

import ctypes
import os
import resource
from collections.abc import Iterator
from pathlib import Path

from cluster.cli.doctor.finding import Finding

# What each path is called in UCX_TLS, but for suffixes such as that of `rc_x`.
_NAMES = {
    "shared memory": ["sm", "shm", "cma"],
    "cuda ipc": ["cuda", "cuda_ipc"],
    "rdma": ["ib", "rc", "dc", "srd"],
    "tcp": ["tcp"],
}


def check(has_gpu: bool, root: Path = Path("/")) -> Iterator[Finding]:
    ports = {
        f"{state.parents[2].name}:{state.parent.name}": "ACTIVE" in state.read_text()
        for state in sorted(root.glob("sys/class/infiniband/*/ports/*/state"))
    }
    active = [port for port, is_active in ports.items() if is_active]
    yield _shared_memory(root)
    yield _rdma(root, list(ports), active)
    yield from _transports(has_gpu, has_rdma=bool(active))
    yield from _devices([*ports, *sorted(p.name for p in root.glob("sys/class/net/*"))], active)


def _shared_memory(root: Path) -> Finding:
    subject, scope = "Shared memory", root / "proc/sys/kernel/yama/ptrace_scope"
    if scope.exists() and (level := int(scope.read_text())) > 1:
        text = f"At kernel.yama.ptrace_scope={level}, an ordinary process cannot write to another."
        remedy = "Set it to 1 with sysctl on the host. From 3, that takes a reboot."
        return Finding("warn", subject, text, remedy)
    if error := _try_process_vm_writev():
        text = f"process_vm_writev is refused ({os.strerror(error)}), as by a seccomp profile."
        return Finding("warn", subject, text, "Allow it, as with Docker's `--cap-add SYS_PTRACE`.")
    return Finding("ok", subject, "Neither the ptrace scope nor seccomp is in its way.")


def _try_process_vm_writev() -> int:
    """Try an empty write to this very process. Returns the error's number, or 0."""
    none = ctypes.c_ulong(0)
    call = ctypes.CDLL(None, use_errno=True).process_vm_writev
    return ctypes.get_errno() if call(os.getpid(), None, none, None, none, none) else 0


def _rdma(root: Path, ports: list[str], active: list[str]) -> Finding:
    if not ports:
        text = "No device, so KV to another machine would cross TCP."
        return Finding("note", "RDMA", text, "One machine needs none. For several, add RDMA NICs.")
    if not active:
        text = f"No port is up, of {', '.join(ports)}."
        return Finding("warn", "RDMA", text, "Check the cables and the subnet manager.")
    if not any(os.access(node, os.R_OK | os.W_OK) for node in root.glob("dev/infiniband/uverbs*")):
        remedy = "Load ib_uverbs. Give a container those devices, as an RDMA device plug-in does."
        return Finding("warn", "RDMA", "No /dev/infiniband/uverbs* can be opened.", remedy)
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit != resource.RLIM_INFINITY:
        text = f"Only {limit >> 10:,} KiB may be locked, and RDMA locks all of the KV cache."
        remedy = "Set `ulimit -l unlimited`, or LimitMEMLOCK=infinity for the container runtime."
        return Finding("warn", "RDMA", text, remedy)
    return Finding("ok", "RDMA", f"Up: {', '.join(active)}. No write to another machine was tried.")


def _transports(has_gpu: bool, has_rdma: bool) -> Iterator[Finding]:
    setting = os.environ.get("UCX_TLS", "all")
    listed = {name.lstrip("\\").partition(":")[0] for name in setting.lstrip("^").split(",")}
    listed |= {name.partition("_")[0] for name in listed if not name.startswith("cuda")}
    is_ban = setting.startswith("^")
    barred = {path for path, names in _NAMES.items() if bool(listed & {*names, "all"}) == is_ban}
    if "tcp" in barred and ("rdma" in barred or not has_rdma):
        text = f"UCX_TLS={setting} leaves no network, and UCX needs one even on one machine."
        yield Finding("fail", "UCX", text, "Unset it, or let it allow tcp.")
    wanted = ["shared memory"]
    if has_gpu:
        wanted.append("cuda ipc")
    if has_rdma:
        wanted.append("rdma")
    if lost := [path for path in wanted if path in barred]:
        text = f"UCX_TLS={setting} rules out {' and '.join(lost)}."
        names = " and ".join(_NAMES[path][0] for path in lost)
        yield Finding("warn", "UCX", text, f"Unset it, or let it allow {names}.")


def _devices(present: list[str], active: list[str]) -> Iterator[Finding]:
    setting = os.environ.get("UCX_NET_DEVICES", "all")
    if setting == "all" or setting.startswith("^"):
        return
    listed = setting.split(",")
    if missing := [name for name in listed if name not in present]:
        text = f"UCX_NET_DEVICES names {', '.join(missing)}, which this machine lacks."
        remedy = f"Unset it, or choose from {', '.join(present)}."
        yield Finding("fail" if missing == listed else "warn", "UCX", text, remedy)
    elif active and not set(listed) & set(active):
        text = f"UCX_NET_DEVICES={setting} names no RDMA port, so KV would leave by TCP."
        yield Finding("warn", "UCX", text, f"Add {' or '.join(active)}.")
