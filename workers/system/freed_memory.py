"""Giving the memory that a process has freed back to the system."""

import ctypes
import gc


def return_freed_memory() -> None:
    """Collect garbage and trim the heap, since glibc otherwise keeps what was freed."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
