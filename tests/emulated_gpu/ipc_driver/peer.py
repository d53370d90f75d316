"""A real `NixlTransport` whose pools are in the stand-in driver's GPU memory."""

import ctypes
import queue
from itertools import count

import numpy as np

from kvtransfer.cache_specs import attention_spec
from kvtransfer.layout import PoolId
from kvtransfer.messages import Address
from kvtransfer.nixl_transport import NixlTransport, Region
from kvtransfer.transport import Write, WriteId

POOLS = PoolId("target", attention_spec(None)), PoolId("target", attention_spec(8))
BLOCKS, BLOCK_BYTES = 8, 1 << 18


class Peer:
    """Its process must find the stand-in as libcuda."""

    def __init__(self, name, fill):
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._address = Address(name, "", b"")
        self._pools = {id: self._allocate(fill) for id in POOLS}
        regions = {
            id: Region(pool.ctypes.data, BLOCKS, BLOCK_BYTES, gpu=0)
            for id, pool in self._pools.items()
        }
        self._events = queue.Queue()
        self._chunks = count()
        self._transport = NixlTransport(name, regions, self._events.put)

    def contact(self):
        return self._address, self._transport.agent_metadata

    def start_write(self, contact, block):
        """Copy one block of each pool to the same place in the receiver's."""
        blocks = {id: [block] for id in POOLS}
        self._transport.write(Write(WriteId("t", next(self._chunks)), *contact, blocks, blocks))

    def next_event(self):
        return self._events.get(timeout=60)

    def write(self, contact, block):
        self.start_write(contact, block)
        return self.next_event()

    def forget(self, contact):
        self._transport.forget(contact[0])

    def start_replacing_agent(self):
        self._transport.replace_agent()

    def replace_agent(self):
        self.start_replacing_agent()
        return self.next_event()

    def values_in(self, block):
        return {int(value) for pool in self._pools.values() for value in np.unique(pool[block])}

    def counter(self, name):
        return ctypes.c_int.in_dll(self._driver, f"fake_ipc_{name}").value

    def stall_copies(self, stalled):
        ctypes.c_int.in_dll(self._driver, "fake_events_pending").value = stalled

    def _allocate(self, fill):
        address = ctypes.POINTER(ctypes.c_uint8)()
        size = ctypes.c_size_t(BLOCKS * BLOCK_BYTES)
        assert self._driver.cuMemAlloc_v2(ctypes.byref(address), size) == 0
        pool = np.ctypeslib.as_array(address, (BLOCKS, BLOCK_BYTES))
        pool.fill(fill)
        return pool
