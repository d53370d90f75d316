import os
import subprocess
import sys
from collections import Counter

import pytest

from kvtransfer.pins import Pins
from kvtransfer.receiver import Receiver
from kvtransfer.sender import Sender
from tests.sim.__main__ import simulate_all
from tests.sim.world import RATES, simulate
from workers.cache.table import BlockTable

SEEDS = int(os.environ.get("BATON_SIM_SEEDS", 300))
EXERCISED = [
    *RATES,
    *["crashed", "frozen", "partition", "drained", "ingress crash", "poison stopped"],
    *["agent replaced", "preemption", "write", "finished choice"],
    *["borrow", "save", "restore", "role order"],
]


def test_every_seed_ends_correct_and_clean():
    seen = simulate_all(range(SEEDS))
    assert [kind for kind in EXERCISED if not seen[kind]] == []


def test_no_bystander_is_blamed_when_every_run_has_a_killer_and_late_news():
    seen = sum((simulate(seed, with_killer=True) for seed in range(SEEDS // 10)), Counter())
    assert seen["poison stopped"] and seen["late message"]


def test_a_seed_replays_exactly_in_another_process():
    command = [sys.executable, "-m", "tests.sim", "--seeds", "20"]
    envs = [os.environ | {"PYTHONHASHSEED": seed} for seed in "12"]
    assert len({subprocess.check_output(command, env=env) for env in envs}) == 1


def unpin_only_the_first_window(original):
    return lambda pins, blocks: original(pins, dict(list(blocks.items())[:1]))


def cache_what_was_only_scheduled(original):
    def commit(table, computed, hashes):
        original(table, min(table.scheduled, len(hashes) * table.block_size), hashes)
        table.computed = computed

    return commit


def unpin_before_the_write_ends(original):
    def write(sender, transfer, blocks):
        original(sender, transfer, blocks)
        sender._pins.release(transfer.grant.transfer)

    return write


def reuse_a_destination_after_a_timeout(original):
    def on_tick(receiver, now_s):
        for transfer_id, quarantine in list(receiver._quarantined.items()):
            if now_s - (quarantine.since_s or now_s) > 5:
                receiver._release(transfer_id)
        original(receiver, now_s)

    return on_tick


def close_no_connection(original):
    def replace_agent(receiver):
        memory = receiver._memory
        original(receiver)
        receiver._outbox.replace_agent = False
        receiver.on_agent_replaced(memory)

    return replace_agent


@pytest.mark.parametrize(
    ("owner", "method", "bug", "symptom"),
    [
        (Pins, "_unpin", unpin_only_the_first_window, "not clean"),
        (BlockTable, "commit", cache_what_was_only_scheduled, "cached"),
        (Sender, "_write", unpin_before_the_write_ends, "cached|stale or misplaced"),
        (Receiver, "on_tick", reuse_a_destination_after_a_timeout, "reached a released block"),
        (Receiver, "replace_agent", close_no_connection, "reached a released block"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_bug_is_caught_within_200_seeds(monkeypatch, owner, method, bug, symptom):
    monkeypatch.setattr(owner, method, bug(getattr(owner, method)))
    with pytest.raises(AssertionError, match=symptom) as caught:
        for seed in range(200):
            simulate(seed)
    assert f"--first {seed} " in caught.value.__notes__[0]
