"""Real NIXL agents as the ranks of two workers."""

import os
import queue
import subprocess
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from kvtransfer.cache_specs import attention_spec
from kvtransfer.layout import PoolId
from kvtransfer.messages import Address, Process
from kvtransfer.nixl_transport import NixlTransport, Region
from kvtransfer.processes import is_alive_on_this_host, own_process
from kvtransfer.slicing import SlicedTransport
from kvtransfer.transport import AgentReplaced, Write, WriteId

# The draft is only on the first rank.
MANY, FEW, DRAFT = (
    PoolId("target", attention_spec(None)),
    PoolId("target", attention_spec(8)),
    PoolId("draft", attention_spec(None)),
)
HEADS = {MANY: 12, FEW: 2, DRAFT: 1}
BLOCKS, HEAD_BYTES = 4, 64
SOURCES, DESTINATIONS = [1, 2], [3, 0]


class Worker:
    def __init__(self, name, tp_size, seed):
        rng = np.random.default_rng(seed)
        self.whole = {
            p: rng.integers(256, size=(BLOCKS, n, HEAD_BYTES), dtype=np.uint8)
            for p, n in HEADS.items()
        }
        self.address, self.events, self.reported = Address(name, "", b""), queue.Queue(), []
        self.heads = [self._heads(rank, tp_size) for rank in range(tp_size)]
        self.pools = [{p: self.whole[p][:, h].copy() for p, h in own.items()} for own in self.heads]
        self.ranks, slices = [], []
        for rank, pools in enumerate(self.pools):
            regions = {
                p: Region(
                    a.ctypes.data, BLOCKS, a[0].nbytes, None, self.heads[rank][p][0] * HEAD_BYTES
                )
                for p, a in pools.items()
            }
            self.ranks.append(NixlTransport(f"{name}{rank}", regions, partial(self._post, rank)))
            slices.append({pool: region.slice for pool, region in regions.items()})
        self.transport = SlicedTransport(self.ranks, slices, self.reported.append)

    def _heads(self, rank, tp_size):
        firsts = {pool: rank * HEADS[pool] // tp_size for pool in (MANY, FEW)}
        heads = {p: range(at, at + max(1, HEADS[p] // tp_size)) for p, at in firsts.items()}
        return heads | ({} if rank else {DRAFT: range(1)})

    def _post(self, *event):
        self.events.put(event)

    def write(self, to):
        blocks = dict.fromkeys(HEADS, SOURCES), dict.fromkeys(HEADS, DESTINATIONS)
        self.transport.write(
            Write(WriteId("t", 7), to.address, to.transport.agent_metadata, *blocks)
        )

    def take_event(self):
        self.transport.on_event(*self.events.get(timeout=60))

    def outcome(self):
        while not self.reported:
            self.take_event()
        return self.reported.pop()


@pytest.fixture
def pair():
    workers = []

    def make(*tp_sizes):
        workers.extend(map(Worker, "ab", tp_sizes, range(2)))
        return workers

    yield make
    for worker in workers:
        worker.transport.close()


@pytest.mark.parametrize("tp_sizes", [(1, 4), (4, 1), (2, 2), (4, 6)])
def test_each_rank_gets_its_own_heads_once(pair, tp_sizes):
    source, destination = pair(*tp_sizes)
    source.write(destination)
    ended = source.outcome()
    for pool, whole in destination.whole.items():
        whole[DESTINATIONS] = source.whole[pool][SOURCES]
    for pools, heads in zip(destination.pools, destination.heads, strict=True):
        np.testing.assert_equal(pools, {p: destination.whole[p][:, h] for p, h in heads.items()})
    wanted = sum(a[DESTINATIONS].nbytes for pools in destination.pools for a in pools.values())
    assert (ended.id, ended.error, ended.bytes_written) == (WriteId("t", 7), None, wanted)
    assert sum(len(rank.connections) for rank in source.ranks) >= max(tp_sizes)


def test_a_write_fails_with_any_part_but_only_once_the_others_have_ended(pair):
    source, destination = pair(2, 1)
    held, (first, second) = [], (rank.write for rank in source.ranks)
    source.ranks[0].write = lambda write: first(replace(write, agent_metadata=b"no such agent"))
    source.ranks[1].write = held.append
    source.write(destination)
    source.take_event()
    assert source.reported == []
    second(*held)
    ended = source.outcome()
    assert ended.error and ended.bytes_written == 0


def test_the_agents_count_as_replaced_only_when_all_are(pair):
    source, destination = pair(1, 2)
    before = destination.transport.agent_metadata
    destination.transport.replace_agent()
    destination.take_event()
    assert destination.reported == []
    assert (
        destination.outcome()
        == AgentReplaced(destination.transport.agent_metadata)
        != AgentReplaced(before)
    )
    source.write(destination)
    assert source.outcome().error is None


def test_a_writer_lives_as_long_as_any_of_its_ranks():
    with subprocess.Popen(["true"]) as dead:
        pass
    assert is_alive_on_this_host(Process(own_process().host, dead.pid, (dead.pid, os.getpid())))
    assert not is_alive_on_this_host(Process(own_process().host, dead.pid, (dead.pid,)))
