"""Tells whether a sender on this host is still alive.

Such a sender copies straight into our memory, and closing our connections does not stop it.
"""

import os
from functools import cache
from pathlib import Path

import psutil

from kvtransfer.messages import Process


@cache
def own_process() -> Process:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return Process(f"{boot} {os.readlink('/proc/self/ns/pid')}", os.getpid())


def is_alive_on_this_host(process: Process) -> bool:
    """True if the sender is on this host, and any of its ranks is alive."""
    pids = process.pid, *process.followers
    return process.host == own_process().host and any(map(_is_alive, pids))


def _is_alive(pid: int) -> bool:
    try:
        found = psutil.Process(pid)
        # The main thread shows as a zombie while the others may still be inside a copy.
        return found.status() != psutil.STATUS_ZOMBIE or found.num_threads() > 1
    except psutil.NoSuchProcess:
        return False
