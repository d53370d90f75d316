"""Which candidates a search keeps, and how much work that takes, on a scripted device."""

import random
from functools import partial

import numpy as np
import pytest

from tests.support.beam_search import search
from tests.support.scripted_worker import BLOCK, POOL, A, Worker
from tests.support.spies import spy_on
from workers.core.cache.pool import BlockPool
from workers.core.modes.beams import BeamSearchGroup
from workers.core.scheduler.step import SampleResult, StepResult
from workers.protocol.requests import BeamRequest

PROMPT, VOCAB_SIZE = [1, 2, 3], 7


def logprobs_after(output):
    """So few values that most candidates tie."""
    return random.Random(str(output)).choices([-0.5, -1.0, -1.5], k=VOCAB_SIZE)


def peaked_logprobs_after(output):
    """Of a vocabulary so large that most of a beam's candidates have no chance."""
    rng = random.Random(str(output))
    return [-rng.randrange(4096) / 64 if rng.random() < 0.9 else -np.inf for _ in range(40)]


def ranking(step, model=logprobs_after):
    if not step.top_k:
        return StepResult()
    logprobs = np.array([model(r.tokens[len(PROMPT) :]) for r in step.top_k.requests])
    tokens = np.argsort(-logprobs, kind="stable")[:, : step.top_k.params["candidates"].max()]
    scores = np.take_along_axis(logprobs, tokens, 1).astype(np.float32)
    return StepResult(top_k=SampleResult(tokens, scores=scores))


@pytest.mark.parametrize("batch_tokens", [3, 64], ids=["split over steps", "in one step"])
@pytest.mark.parametrize("stops", [(), (0,), (2, 5)])
@pytest.mark.parametrize("length_penalty", [-1.0, 0.0, 1.0, 2.0])
def test_ties_go_to_the_earlier_beam_and_then_to_its_earlier_candidate(
    batch_tokens, stops, length_penalty
):
    worker, widths = Worker(batch_tokens=batch_tokens), [1, 2, 4, 5]
    options = {"stop_tokens": frozenset(stops), "length_penalty": length_penalty}
    for width in widths:
        worker.submit(str(width), PROMPT, 9, kind=BeamRequest, n=width, **options)
    while worker.core.scheduler.running or worker.core.scheduler.waiting:
        worker.step(ranking)
    ended = [output for output in worker.reports()[A].each_output() if output.finish]
    for width in widths:
        found = [[s.token for s in o.samples] for o in ended if o.request == str(width)]
        assert found == search(logprobs_after, BeamRequest("", None, 9, n=width, **options))


@pytest.mark.parametrize("seed", range(12))
def test_unlike_searches_in_the_same_steps_each_find_their_own_beams(seed):
    rng, requests = random.Random(seed), []
    model = rng.choice([logprobs_after, peaked_logprobs_after])
    worker = Worker(batch_tokens=rng.choice([5, 17, 256]))
    for id in "abcdef":
        stops = frozenset(rng.sample(range(VOCAB_SIZE), rng.choice([0, 1, 4])))
        options = {"n": rng.choice([1, 3, 8, 20]), "stop_tokens": stops}
        options["length_penalty"] = rng.choice([-10.0, 0.0, 1.0, 3.0])
        requests.append(BeamRequest(id, None, rng.randint(5, 14), **options))
        worker.submit(id, PROMPT, requests[-1].max_tokens, kind=BeamRequest, **options)
        worker.step(partial(ranking, model=model))
    while worker.core.scheduler.running or worker.core.scheduler.waiting:
        worker.step(partial(ranking, model=model))
    ended = [output for output in worker.reports()[A].each_output() if output.finish]
    for request in requests:
        found = [[s.token for s in o.samples] for o in ended if o.request == request.id]
        assert found == search(model, request)
    assert worker.core.scheduler.pools[POOL].status().held == 0


@pytest.mark.parametrize("broken", range(4))
def test_a_beam_whose_scores_overflow_is_dropped_and_costs_no_other_its_place(broken):
    def answers(score):
        def overflowing(step):
            result = ranking(step)
            if step.top_k and len(step.top_k) == 4:
                result.top_k.scores[broken] = score
            return result

        worker = Worker()
        worker.submit("a", PROMPT, 5, kind=BeamRequest, n=4)
        while worker.core.scheduler.running or worker.core.scheduler.waiting:
            worker.step(overflowing)
        return [[s.token for s in o.samples] for o in worker.reports()[A].each_output() if o.finish]

    assert answers(np.nan) == answers(-1e9) != []


def test_a_step_without_an_event_calls_no_search_and_takes_blocks_only_to_grow():
    worker = Worker()
    for id, width in zip("abc", (2, 4, 5), strict=True):
        worker.submit(id, PROMPT, kind=BeamRequest, n=width)
    for _ in range(2):  # in which they fork
        worker.step(ranking)
    with spy_on(BeamSearchGroup, "on_candidates") as calls, spy_on(BlockPool, "allocate") as taken:
        steps = [worker.step(ranking) for _ in range(2 * BLOCK)]
    assert all(len(step.top_k) == 11 for step in steps) and any(s.batch.copies for s in steps)
    assert (calls.call_count, taken.call_count) == (0, 2 * 11)


def test_a_search_with_n_outputs_is_called_again_only_to_end():
    def stops_at_first(output):
        """Each of the first two steps ends an output, and the beams then lose ground slowly."""
        if len(output) < 2:
            return [-1.0, -0.1, -1.5, -9.0]
        return [-90.0, -0.05, -0.06, -9.0]

    worker, options = Worker(), {"n": 2, "stop_tokens": frozenset([0]), "length_penalty": 0.0}
    worker.submit("a", PROMPT, 99, kind=BeamRequest, **options)
    steps = 0
    with spy_on(BeamSearchGroup, "on_candidates") as calls:
        while worker.core.scheduler.running or worker.core.scheduler.waiting:
            worker.step(partial(ranking, model=stops_at_first))
            steps += 1
    found = [[s.token for s in o.samples] for o in worker.reports()[A].each_output() if o.finish]
    assert found == search(stops_at_first, BeamRequest("", None, 99, **options))
    assert 15 < steps < 30 and calls.call_count == 3
