"""Biases and bans are turned into arrays once, and stay right as the batch changes."""

import gc
import random
import weakref
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch

from tests.support.bans import BANS
from tests.support.models import prompt_of
from workers.backends.cpu.backend import CpuBackend
from workers.core.scheduler.sampling import GRAMMAR, PARAMS_DTYPE, SampleBatch, SampleRequest
from workers.protocol.requests import SamplingParams
from workers.runner import bad_words, sampler, token_masks
from workers.runner.sample_rows import SampleRows
from workers.runner.sampler import Sampler
from workers.runner.token_lists import TokenListCache

VOCAB = 20
MASK_BYTES = 3
JOINS = [
    (sampler, "_join_biases"),
    (sampler, "_join_stops"),
    (bad_words, "_join"),
    (token_masks, "_join_allowed"),
]


@pytest.fixture
def new_sampler():
    return lambda: Sampler(CpuBackend(torch.float32, torch.get_num_threads()), mock.Mock())


@pytest.fixture
def joins(monkeypatch):
    """Each kind of join, with a count of its calls."""
    for module, name in JOINS:
        monkeypatch.setattr(module, name, mock.Mock(wraps=getattr(module, name)))
    return [getattr(module, name) for module, name in JOINS]


def batch_of(requests):
    rows, params = np.arange(len(requests)), np.array([r.record() for r in requests], PARAMS_DTYPE)
    positions = np.array([len(request.tokens) for request in requests])
    features = int(np.bitwise_or.reduce(params["features"]))
    return SampleBatch(rows, rows, rows, positions, params, np.array(requests), features, -1)


def step(sampler, *batches, unseen=None, shifts=None):
    sampler.token_lists.start_step()
    rows = SampleRows(None, unseen=unseen, shifts=shifts)
    return [sampler.adjust(torch.zeros(len(batch), VOCAB), batch, rows) for batch in batches]


def random_request(rng):
    options = {
        "logit_bias": {rng.randrange(VOCAB): rng.randint(1, 9) for _ in range(rng.randint(1, 5))},
        "allowed_tokens": rng.choice([b"\xf7\x7f\x0f", rng.randbytes(MASK_BYTES)]),
        "bad_words": tuple(
            (*rng.choices(range(2), k=rng.randint(1, 4)), rng.randrange(VOCAB))
            for _ in range(rng.randint(1, 4))
        ),
    }
    params = SamplingParams(**{name: own for name, own in options.items() if rng.random() < 0.5})
    stops, guide = frozenset(rng.sample(range(VOCAB), 2)), rng.choice([None, None, object()])
    return SampleRequest(params, 0, [0, 1], 2, stops, rng.choice([0, 3, 9]), guide=guide)


def expected_scores(request, unseen, shift, grammar_mask):
    params, known = request.params, request.tokens[request.prompt_tokens :]
    output = [*known, *(token for token in unseen if token >= 0)]
    banned = {word[-1] for word in params.bad_words if (*output[1 - len(word) :],) == word[:-1]}
    if len(known) + shift < request.min_tokens:
        banned |= request.stop_tokens
    for mask in filter(None, [params.allowed_tokens, grammar_mask]):
        banned |= {token for token in range(VOCAB) if not mask[token // 8] >> token % 8 & 1}
    return [-np.inf if t in banned else params.logit_bias.get(t, 0) for t in range(VOCAB)]


@pytest.mark.parametrize("seed", range(5))
def test_each_row_keeps_its_own_rules_as_sequences_come_go_and_move(new_sampler, seed):
    rng, sampler = random.Random(seed), new_sampler()
    running = [random_request(rng) for _ in range(6)]
    for _ in range(100):
        match rng.choice(["none", "none", "replace", "move", "repeat"]):
            case "replace":
                running[rng.randrange(6)] = random_request(rng)
            case "move":
                rng.shuffle(running)
            case "repeat":
                running[rng.randrange(6)] = rng.choice(running)
        batch = batch_of(running)
        masks = [rng.choice([b"", rng.randbytes(MASK_BYTES + 1)]) for _ in running]
        masks = [own if request.guide else b"" for own, request in zip(masks, running, strict=True)]
        batch.masks = np.array(masks, object) if batch.features & GRAMMAR else None
        unseen = [[rng.randint(-1, 1)] for _ in running]
        shifts = [rng.randrange(3) for _ in running] if rng.random() < 0.5 else None
        (scores,) = step(
            sampler, batch, unseen=torch.tensor(unseen), shifts=shifts and torch.tensor(shifts)
        )
        expected = map(expected_scores, running, unseen, shifts or [0] * 6, masks)
        assert scores.tolist() == list(expected)
        for request in dict.fromkeys(running):
            request.tokens.append(rng.randrange(2))


def counted_choices(reads, number, choices=1):
    """The choices of a request with every list. `reads` counts the passes over those."""

    def counted(kind, values):
        class Counted(kind):
            def __iter__(self):
                reads[number] += 1
                return super().__iter__()

        return Counted(values)

    params = SamplingParams(
        logit_bias=counted(dict, {1: 1.0}),
        bad_words=counted(tuple, [(2, number, 3)]),
        allowed_tokens=number.to_bytes(MASK_BYTES),
    )
    stops = counted(frozenset, [4])
    return [SampleRequest(params, choice, [0], 1, stops, 99) for choice in range(choices)]


def test_a_requests_lists_are_read_only_at_first_and_joined_only_on_a_change(new_sampler, joins):
    sampler, reads = new_sampler(), Counter()
    requests = [own for number in range(1024) for own in counted_choices(reads, number)]
    for _ in range(3):
        step(sampler, *(batch_of(requests[at : at + 128]) for at in range(0, 1024, 128)))
    assert [join.call_count for join in joins] == [8] * 4
    once = reads[0]
    reads.clear()
    for _ in range(3):  # in which they all wait
        step(sampler)
    step(sampler, batch_of(requests[1:] + counted_choices(reads, 1024, choices=8)))
    assert reads == {1024: once} and once


def test_a_mask_is_sent_to_the_device_once_however_many_rows_there_are():
    shared = [SamplingParams(allowed_tokens=bytes(1000)) for _ in range(50)]
    batch = batch_of([SampleRequest(own, 0, [0], 1) for own in shared + [SamplingParams()] * 50])
    upload = mock.Mock(wraps=torch.from_numpy)
    masks = token_masks.token_masks(upload, TokenListCache(), batch, 8000)
    assert masks.tolist() == [[0] * 1000] * 50 + [[255] * 1000] * 50
    assert sum(call.args[0].nbytes for call in upload.call_args_list) == 2 * 1000 + 100 * 8


def test_an_engine_joins_once_for_many_steps_and_then_keeps_nothing(make_rig, joins):
    rig = make_rig(prefill=None)
    for join in joins:  # which start-up has called
        join.reset_mock()
    options = {"stop_tokens": frozenset([1]), "min_tokens": 20}
    rig.finish(rig.submit(prompt_of(9), 20, sampling=BANS | {"logit_bias": {10: 1.0}}, **options))
    assert [join.call_count for join in joins] == [1] * 4
    lists = weakref.ref(joins[0].call_args.args[0][0])
    for join in joins:
        join.reset_mock()
    rig.finish(rig.submit(prompt_of(9), 4))
    gc.collect()
    assert lists() is None
