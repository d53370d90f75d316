"""The verifier, the n-gram index and the acceptance rule, against plain definitions."""

import random

import numpy as np
import pytest

from workers.core.arrays import ints
from workers.core.drafts.acceptance import record_acceptance, worthwhile_depths
from workers.core.drafts.ngram import MATCH_LENGTHS, NgramIndex, SequenceNgrams
from workers.core.scheduler.slots import SlotTable
from workers.core.scheduler.step import Drafts
from workers.core.scheduler.tree import ROOT, Tree
from workers.core.scheduler.verifier import accepted_rows


def deepest_path(tree, drafts, sampled):
    """`sampled` has the token after the root, and then the one after each node."""
    paths = [tree.path_to(node) for node in range(ROOT, len(tree))]
    right = [p for p in paths if all(drafts[n] == sampled[tree.parents[n] + 1] for n in p)]
    return max(right, key=len)


@pytest.mark.parametrize("seed", range(20))
def test_each_sequence_accepts_its_deepest_right_path(seed):
    rng = random.Random(seed)
    parents, depths, inputs, sampled, expected = [], [], [], [], []
    for _ in range(12):
        nodes, root = rng.randint(0, 9), len(parents)
        tree = Tree(tuple(rng.randrange(max(ROOT, n - 3), n) for n in range(nodes)))
        drafts, own = rng.choices([0, 1], k=nodes), rng.choices([0, 1], k=nodes + 1)
        parents += [root, *(root + 1 + parent for parent in tree.parents)]
        depths += [0, *tree.depths]
        inputs += [7, *drafts]
        sampled += own
        expected += [root, *(root + 1 + node for node in deepest_path(tree, drafts, own))]
    shape = Drafts(ints(*parents), ints(*depths), *[None] * 5)
    assert accepted_rows(shape, ints(*inputs), ints(*sampled)).nonzero()[0].tolist() == expected


def longest_earlier_suffix(tokens):
    match = 0, 0
    for length in MATCH_LENGTHS:
        ends = [e for e in range(length, len(tokens)) if tokens[e - length : e] == tokens[-length:]]
        match = (length, ends[-1]) if ends else match
    return match


@pytest.mark.parametrize("seed", range(20))
def test_an_ngram_is_found_where_it_last_ended_in_the_prompt_or_the_output(seed):
    rng, text = random.Random(seed), []
    while len(text) < 150:
        start = rng.randrange(len(text) + 1)
        text += text[start : start + rng.randrange(25)] + rng.choices([0, 1, 200_000], k=2)
    known = rng.choice([1, 2, 10, 80])
    ngrams = SequenceNgrams(NgramIndex(text[:known]), known)
    while known < len(text):
        assert ngrams.longest_match(text[:known]) == longest_earlier_suffix(text[:known])
        known += rng.randint(1, 4)


def test_a_long_run_of_accepted_drafts_is_soon_forgotten():
    table = SlotTable([])
    slots = ints(table.allocate())
    for accepted in [4] * 200 + [0] * 25:
        record_acceptance(table, slots, np.full(1, 4), np.full(1, accepted))
    assert worthwhile_depths(table, slots).tolist() == [0]
