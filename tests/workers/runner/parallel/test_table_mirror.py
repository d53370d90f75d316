"""A follower's block tables equal the leader's, though a step sends only what has changed."""

import pickle
import random
from collections import Counter, defaultdict

import numpy as np
import pytest

from tests.sim.world import simulate
from tests.support.chunks import sampling_always
from tests.support.scripted_worker import BLOCK, Worker
from workers.core.cache.block_table import BlockTable
from workers.core.cache.manager import KVCacheManager
from workers.core.scheduler.scheduler import Scheduler
from workers.runner.parallel.table_mirror import TableMirror, for_followers

SEEDS = [*range(30), 310]  # the last has drafts that follow drafts in flight


def relayed(mirror, batch):
    received = mirror.receive(pickle.loads(pickle.dumps(for_followers(batch))))
    for pool in batch.pages:
        ours, theirs = batch.page_indices(pool), received.page_indices(pool)
        assert all(map(np.array_equal, ours, theirs)), "a follower has other blocks"
    return received


@pytest.fixture
def followed(monkeypatch):
    """Gives every simulated worker a follower, and counts what their batches had."""
    schedule, mirrors, sizes = Scheduler.schedule, {}, defaultdict(set)
    rng, seen = random.Random(0), Counter()

    def schedule_and_relay(scheduler):
        step = schedule(scheduler)
        if step and (batch := step.batch):
            mirror = mirrors.setdefault(scheduler, TableMirror(len(batch.pages)))
            if rng.random() < 0.1:  # as in a warm-up, it has blocks of its own
                relayed(mirror, batch.compact())
            tables = [table.block_ids for table in relayed(mirror, batch).pages.values()]
            assert np.array_equal(tables, batch.storage.block_ids), "a follower has other blocks"
            sizes[scheduler].add(len(tables[0]))
            seen["growth"] += len(sizes[scheduler]) > 1
            seen["fork"] += bool(batch.copies)
            seen["tree"] += bool(batch.trees)
            seen["drafts"] += bool(step.drafts)
            seen["two steps in flight"] += bool(step.pending)
            seen["shift"] += bool(batch.shifts)
            seen["window"] += any(batch.visible_blocks(pool)[0].any() for pool in batch.pages)
        return step

    monkeypatch.setattr(Scheduler, "schedule", schedule_and_relay)
    return seen


def test_a_follower_has_the_leaders_blocks_in_every_simulated_step(followed):
    seen = sum(map(simulate, SEEDS), Counter()) + followed
    assert [kind for kind in followed if not seen[kind]] == []
    assert all(seen[k] for k in ["preemption", "finished BeamRequest", "target write", "restore"])


@pytest.mark.parametrize("method", ["grow", "follow", "fork", "reserve", "_move_to_region"])
def test_a_change_that_is_not_noted_would_be_caught(followed, monkeypatch, method):
    owner, attribute = (
        (KVCacheManager, "storage") if method == "follow" else (BlockTable, "_storage")
    )
    original = getattr(owner, method)

    def unnoted(caller, *arguments):
        storage = getattr(caller, attribute)
        before = dict(storage._changed_lines)
        result = original(caller, *arguments)
        storage._changed_lines = before
        return result

    monkeypatch.setattr(owner, method, unnoted)
    with pytest.raises(AssertionError, match="a follower has other blocks"):
        for seed in SEEDS:
            simulate(seed)


def bytes_of_decode_steps(context):
    worker, sent = Worker(batch_tokens=8192), []

    def send(step):
        sent.append(len(pickle.dumps(for_followers(step.batch))))
        return sampling_always(5, step)

    for number in range(8):
        worker.submit(str(number), [*range(context), number])
    for _ in range(10 + 4 * BLOCK):
        worker.step(send)
    return sum(sent[10:])


def test_what_a_step_sends_does_not_grow_with_the_context():
    assert bytes_of_decode_steps(8192) == pytest.approx(bytes_of_decode_steps(128), rel=0.02)
