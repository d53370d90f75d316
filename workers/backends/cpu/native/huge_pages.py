"""Huge pages for weights and KV. A step reads them all, and would keep missing the TLB."""

import ctypes
import mmap

from torch import Tensor


def prefer_huge_pages(tensor: Tensor) -> Tensor:
    """Ask for huge pages where the tensor is not yet written. A refusal is harmless."""
    offset = tensor.data_ptr() % mmap.PAGESIZE
    start, size = (
        ctypes.c_void_p(tensor.data_ptr() - offset),
        ctypes.c_size_t(tensor.nbytes + offset),
    )
    ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return tensor
