import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.sim.__main__ import simulate_all
from tests.sim.world import DISK_RATES, PROPOSERS, RATES, simulate

SEEDS = int(os.environ.get("BATON_SIM_SEEDS", 300))
OVERLAPPING_DRAFTS = 310, 574, 621  # seeds with drafts after drafts in flight, which is rare
EXERCISED = [
    *RATES,
    *DISK_RATES,
    *["crashed", "frozen", "partition", "drained", "ingress crash", "poison stopped"],
    *["agent replaced", "preemption", "target write", "draft write", "write to a follower"],
    *["finished Request", "finished BeamRequest", "finished ScoreRequest", "packed items"],
    *(f"{proposer} drafts" for proposer in PROPOSERS),
    *(f"{proposer} tree" for proposer in PROPOSERS if proposer != "ngram"),
    *["target KV of a side branch", "draft KV of a side branch", "drafts chosen by cost"],
    *["finished EchoRequest", "guided sample", "hand-off without the draft"],
    *["late mask", "late mask with drafts", "grammar over its budget"],
    *["prefix fetch", "save", "restore", "role order", "step that only decodes"],
    "event during a step",
    *["migration from draining", "migration from prefill", "migration from decode"],
    *["prefix evacuated", "new worker warmed", "read of a peer's block"],
    *["read of a dead worker's block", "read of full", "read of window", "read of recurrent"],
    *["finished with an adapter", "adapter swapped", "step with several adapters"],
    *["write of latent", "write of recurrent", "state restored", "state from the cache"],
    *["state advanced in place", "state inside a chunk"],
    *(f"{kind} drafts after drafts accepted in flight" for kind in ("model", "eagle3", "medusa")),
]


def test_every_seed_ends_correct_and_clean():
    seen = simulate_all([*range(SEEDS), *OVERLAPPING_DRAFTS])
    assert [kind for kind in EXERCISED if not seen[kind]] == []


def test_a_late_mask_does_not_roll_back_a_draft_model_that_is_catching_up():
    assert simulate(1323, with_state=True)["late mask"]


def test_a_tree_of_ngram_drafts_keeps_to_its_depth():
    assert simulate(19107)["ngram drafts"]


@pytest.mark.slow
def test_no_bystander_is_blamed_when_every_run_has_a_killer_and_late_news():
    seen = sum((simulate(seed, with_killer=True) for seed in range(SEEDS // 10)), Counter())
    assert seen["poison stopped"] and seen["late message"]


@pytest.mark.slow
def test_a_seed_replays_exactly_in_another_process():
    command = [sys.executable, "-m", "tests.sim", "--seeds", "20"]
    envs = [os.environ | {"PYTHONHASHSEED": seed} for seed in "12"]
    assert len({subprocess.check_output(command, env=env) for env in envs}) == 1
