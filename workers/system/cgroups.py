"""The limits that a container, a pod or a job puts on this process's memory.

Version 2 has been read only from stand-in files.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIPS, MOUNTS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, which is unnamed in version 2: the limit, the use, and the page cache in that use.
_NAMES = {
    "": ("memory.max", "memory.current", "(?:in)?active_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
}


def bytes_under_each_limit() -> Iterator[int]:
    """Yield the bytes left under the limit of this process's cgroup, and of each above it.

    The page cache counts as free, as the kernel would drop it.
    """
    memberships = MEMBERSHIPS.read_text() if MEMBERSHIPS.exists() else ""
    for controller, path in re.findall(r"^\d+:(memory|):/(.*)", memberships, re.M):
        limit, use, cache = _NAMES[controller]
        for group in Path(path), *Path(path).parents:
            folder = MOUNTS / controller / group
            with contextlib.suppress(OSError, ValueError):  # it is not mounted, or has no limit
                unused = int((folder / limit).read_text()) - int((folder / use).read_text())
                cached = re.findall(rf"^{cache} (\d+)", (folder / "memory.stat").read_text(), re.M)
                yield unused + sum(map(int, cached))
