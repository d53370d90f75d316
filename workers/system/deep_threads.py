"""Threads on which a client's grammar may be compiled."""

import threading
from concurrent.futures import ThreadPoolExecutor

# llguidance follows references by recursion, and an overflow would end the process. This is room
# for the longest chain that fits in a grammar. Only what is used takes memory.
STACK_BYTES = 256 << 20


def deep_threads(count: int, name: str) -> ThreadPoolExecutor:
    """Return a pool of `count` threads with stacks deep enough for any grammar."""
    pool, started = ThreadPoolExecutor(count, name), threading.Barrier(count)
    usual = threading.stack_size(STACK_BYTES)
    for _ in range(count):
        pool.submit(started.wait)  # so that each is started now, with this size
    threading.stack_size(usual)
    return pool
