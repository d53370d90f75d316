"""The verifier and the n-gram look-up, against plain definitions."""

import random

import pytest

from workers.core.arrays import ints
from workers.core.drafts import ngram_index
from workers.core.drafts.ngram import continuations
from workers.core.drafts.ngram_index import MATCH_LENGTHS, NgramIndex, SequenceNgrams, whole_pieces
from workers.core.scheduler.step import Drafts, SampleResult, StepResult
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
        drafts = [tree.parents[:node].count(tree.parents[node]) for node in range(nodes)]
        own = rng.choices([0, 0, 1, 2], k=nodes + 1)
        parents += [root, *(root + 1 + parent for parent in tree.parents)]
        depths += [0, *tree.depths]
        inputs += [7, *drafts]
        sampled += own
        expected += [root, *(root + 1 + node for node in deepest_path(tree, drafts, own))]
    shape = Drafts(ints(*parents), ints(*depths), *[None] * 5)
    result = StepResult(SampleResult(ints(*sampled)[:, None]), ints(*inputs))
    assert accepted_rows(shape, result).nonzero()[0].tolist() == expected


def earlier_suffixes(tokens):
    lengths = {
        end: length
        for length in MATCH_LENGTHS
        for end in range(length, len(tokens))
        if tokens[end - length : end] == tokens[-length:]
    }
    return sorted(((length, end) for end, length in lengths.items()), reverse=True)


def ngrams_after(prompt_tokens, most_tokens):
    return SequenceNgrams(NgramIndex(0, whole_pieces(prompt_tokens)), most_tokens)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("piece_tokens", [7, 32, ngram_index.PIECE_TOKENS])
def test_an_ngram_is_found_where_it_last_ended_in_the_prompt_or_the_output(
    monkeypatch, seed, piece_tokens
):
    monkeypatch.setattr(ngram_index, "PIECE_TOKENS", piece_tokens)
    rng, text = random.Random(seed), []
    while len(text) < 150:
        start = rng.randrange(len(text) + 1)
        text += text[start : start + rng.randrange(25)] + rng.choices([0, 1, 256, 200_000], k=2)
    known = rng.choice([1, 2, 10, 80])
    ngrams = ngrams_after(known, len(text))
    while known < len(text):
        while ngrams.is_behind(text[:known]):
            ngrams.add_piece(text[:known])
        assert ngrams.matches(text[:known], 1) == earlier_suffixes(text[:known])[:1]
        assert ngrams.matches(text[:known], 4) == earlier_suffixes(text[:known])[:4]
        known += rng.randint(1, 4)


def test_bytes_that_match_across_the_edges_of_tokens_hide_no_match():
    tokens = [1, 2, 3, 9, 1 << 8, 2 << 8, 3 << 8, 0, 1, 2, 3]
    assert ngrams_after(len(tokens), len(tokens)).matches(tokens, 1) == [(3, 3)]


def offered_paths(text, nodes, branches):
    tokens = list(text.encode())
    matches = ngrams_after(len(tokens), len(tokens)).matches(tokens, 6)
    tree = continuations(tokens, matches, nodes, branches, most_depth=nodes)
    return [bytes(tree.tokens[n] for n in tree.path_to(node)).decode() for node in tree.offered]


def test_matches_that_disagree_branch_after_their_common_prefix():
    text = "1abcXY. 2abcXZ, 3abcW! 4abc"
    assert set(offered_paths(text, 5, 2)) == {"X", "W", "XZ", "XY", "W!"}
    assert offered_paths(text, 3, 1) == ["W", "W!", "W! "]


def test_a_long_match_keeps_the_nodes_from_a_short_one():
    text = "the quick brown fox jumps. a box of; the quick brown fox"
    assert offered_paths(text, 4, 2) == [" ", " j", " ju", " jum"]
