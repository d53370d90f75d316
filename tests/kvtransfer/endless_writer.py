"""A process that fills a peer's pool with ones, again and again, whatever the outcome."""

import queue
import sys
from itertools import count

import numpy as np

from kvtransfer.cache_specs import attention_spec
from kvtransfer.layout import PoolId
from kvtransfer.messages import Address
from kvtransfer.nixl_transport import NixlTransport, Region
from kvtransfer.transport import Write, WriteId

POOL, BLOCKS, BLOCK_BYTES = PoolId("target", attention_spec(None)), 64, 1 << 20


def start(name, fill):
    pool, events = np.full((BLOCKS, BLOCK_BYTES), fill, np.uint8), queue.Queue()
    region = Region(pool.ctypes.data, BLOCKS, BLOCK_BYTES, None)
    return pool, events, NixlTransport(name, {POOL: region}, events.put)


if __name__ == "__main__":
    pool, events, transport = start("writer", 1)
    blocks = {POOL: list(range(BLOCKS))}
    for number in count():
        agent_metadata = bytes.fromhex(sys.argv[1])
        transport.write(
            Write(WriteId("t", number), Address("", "", b""), agent_metadata, blocks, blocks)
        )
        print("failed" if events.get().error else "written", flush=True)
        if "--once" in sys.argv:
            input()
