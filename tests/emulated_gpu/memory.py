"""The card's memory as PyTorch's caching allocator accounts for it, and page-locked host memory."""

import mmap
import threading

import torch

from tests.emulated_gpu.card import card

CONTEXT_BYTES = 512 << 20  # what a process takes before its first tensor
BLOCK_BYTES = 512
# From this size, memory takes room on the host only where it is written. So a pool can be huge.
SPARSE_BYTES = 4 << 20
_MAP_NORESERVE = 0x4000


class Allocator:
    """It has no fragments, and sees no other process."""

    def __init__(self):
        self.allocated = self.reserved = self.peak_reserved = 0
        self._lock = threading.RLock()  # a collection may free a tensor inside `take`

    def take(self, size):
        with self._lock:
            if CONTEXT_BYTES + self.allocated + size > card.total_bytes:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
            self.allocated += size
            self.reserved = max(self.reserved, self.allocated)
            self.peak_reserved = max(self.peak_reserved, self.reserved)

    def give_back(self, size):
        with self._lock:
            self.allocated -= size

    def empty_cache(self):
        self.reserved = self.allocated

    def reset_peak(self):
        self.peak_reserved = self.reserved

    def free_and_total(self):
        return card.total_bytes - CONTEXT_BYTES - self.reserved, card.total_bytes


allocator = Allocator()


class Allocation:
    """A tensor's claim on the card's memory, which its views share.

    Queued work keeps the bytes alive but not the claim, as a stream orders their reuse.
    """

    size = 0

    def __init__(self, size, source):
        """`source` is the allocator, or a graph's pool."""
        self.source = source
        rounded = -(-size // BLOCK_BYTES) * BLOCK_BYTES
        source.take(rounded)
        self.size, self.requested = rounded, size
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        self.mapping = mmap.mmap(-1, size, flags) if size >= SPARSE_BYTES else None

    def __del__(self):
        self.source.give_back(self.size)

    def backing(self, shape, strides, dtype):
        if self.mapping is None:
            return torch.empty_strided(shape, strides, dtype=dtype)
        return torch.frombuffer(self.mapping, dtype=dtype).as_strided(shape, strides)


def poison(tensor):
    """Fills a host tensor with values that spoil any result: NaN, or a huge index."""
    if tensor.is_floating_point():
        return tensor.fill_(torch.nan)
    return tensor.fill_(True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max)


class Cudart:
    """The calls of `torch.cuda.cudart()` that lock pages. Each returns CUDA's status."""

    ALREADY_REGISTERED, NOT_REGISTERED = 712, 713

    def __init__(self):
        self.registered = {}  # sizes, by address

    def cudaHostRegister(self, address, size, flags):
        if any(a < address + size and address < a + n for a, n in self.registered.copy().items()):
            return self.ALREADY_REGISTERED
        self.registered[address] = size
        return 0

    def cudaHostUnregister(self, address):
        return 0 if self.registered.pop(address, None) else self.NOT_REGISTERED


cudart = Cudart()


def pinned(tensor):
    tensor.untyped_storage().is_page_locked = True
    return tensor


def is_pinned(tensor):
    if tensor.is_cuda:
        return False
    if getattr(tensor.untyped_storage(), "is_page_locked", False):
        return True
    return any(a <= tensor.data_ptr() < a + n for a, n in cudart.registered.copy().items())
