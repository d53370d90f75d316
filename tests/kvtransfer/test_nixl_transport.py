import queue
import time

import numpy as np
import pytest

from kvtransfer.cache_specs import attention_spec
from kvtransfer.layout import PoolId
from kvtransfer.messages import Address
from kvtransfer.nixl_transport import NixlTransport, Region
from kvtransfer.transport import Write, WriteId

FULL, WINDOW = PoolId("target", attention_spec(None)), PoolId("target", attention_spec(8))


class Side:
    def __init__(self, name, seed):
        rng = np.random.default_rng(seed)
        self.address = Address(name, "", b"")
        self.pools = {FULL: rng.random((6, 512)), WINDOW: rng.random((4, 1024))}
        regions = {
            id: Region(a.ctypes.data, len(a), a[0].nbytes, None) for id, a in self.pools.items()
        }
        self.ended = queue.Queue()
        self.transport = NixlTransport(name, regions, self.ended.put)

    def write(self, to, sources, destinations):
        write = Write(
            WriteId("t", 0), to.address, to.transport.agent_metadata, sources, destinations
        )
        self.transport.write(write)
        return self.ended.get(timeout=60)


@pytest.fixture
def sides():
    sides = Side("source", 0), Side("destination", 1)
    yield sides
    for side in sides:
        side.transport.close()


def test_a_write_changes_the_named_blocks_of_each_pool_and_no_others(sides):
    source, destination = sides
    expected = {id: pool.copy() for id, pool in destination.pools.items()}
    expected[FULL][[5, 0]] = source.pools[FULL][[1, 2]]
    expected[WINDOW][3] = source.pools[WINDOW][1]
    ended = source.write(destination, {FULL: [1, 2], WINDOW: [1]}, {FULL: [5, 0], WINDOW: [3]})
    assert (ended.error, ended.bytes_written) == (None, 8 * (2 * 512 + 1024))
    np.testing.assert_equal(destination.pools, expected)


def test_a_failed_write_is_reported_and_the_next_one_works(sides):
    source, destination = sides
    assert source.write(destination, {FULL: [0]}, {FULL: [1 << 30]}).error
    assert source.write(destination, {FULL: [0]}, {FULL: [1]}).error is None
    source.transport.forget(destination.address)
    assert source.write(destination, {FULL: [0]}, {FULL: [2]}).error is None
    assert (destination.pools[FULL][1:3] == source.pools[FULL][0]).all()


def test_idle_agents_sleep(sides):
    """With NIXL's public settings each would spin on a quarter of a core."""
    sides[0].write(sides[1], {FULL: [0]}, {FULL: [0]})
    before_s = time.process_time()
    time.sleep(2)
    assert time.process_time() - before_s < 0.2
