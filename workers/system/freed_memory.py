"""Giving the memory that a process has freed back to the system."""

import ctypes
import gc


def return_freed_memory() -> None:
    """The process holds its garbage until a collection, and glibc keeps what was freed."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
