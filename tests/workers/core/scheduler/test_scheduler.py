"""The worker core on a scripted device. The simulator has the same core under faults."""

from collections import deque

import numpy as np
import pytest

from kvtransfer.prompt import Prompt
from tests.support.chunks import sampling_always
from tests.support.scripted_worker import A, B, Worker
from tests.support.spies import spy_on
from workers.core.cache.manager import KVCacheManager
from workers.core.cache.pool import BlockPool
from workers.core.scheduler.step import SampleResult, StepResult
from workers.protocol.messages import Generate
from workers.protocol.requests import (
    BeamRequest,
    Output,
    Request,
    SamplingParams,
    TokenColumns,
    pack_keys,
)

PENALISED = SamplingParams(presence_penalty=1)


def spans(step):
    return list(zip(step.batch.starts.tolist(), step.batch.ends.tolist(), strict=True))


def test_decoding_sequences_go_first_and_a_cut_prompt_ends_on_a_block_boundary():
    worker = Worker(batch_tokens=16)
    worker.submit("short", [1, 2, 3], priority=1)
    worker.step()
    worker.submit("long", list(range(100, 130)))
    assert [spans(worker.step()) for _ in range(3)] == [
        [(3, 4), (0, 12)],
        [(4, 5), (12, 24)],
        [(5, 6), (24, 30)],
    ]


def test_tokens_between_the_first_and_the_last_travel_as_columns_to_their_own_ingress():
    worker = Worker()
    for id, ingress in ("a1", A), ("b", B), ("a2", A):
        worker.submit(id, [1, 2], 3, ingress)
    reports = []
    for _ in range(3):
        worker.step()
        reports.append(worker.reports())
    assert [type(own[B].outputs[0]) for own in reports] == [Output, TokenColumns, Output]
    assert reports[1][A].outputs == [TokenColumns(pack_keys([("a1", 0, 0), ("a2", 0, 0)]), [5, 5])]
    outputs = [output for own in reports for output in own[B].each_output()]
    assert [(o.request, len(o.samples), o.finish) for o in outputs] == [
        ("b", 1, None),
        ("b", 1, None),
        ("b", 1, "length"),
    ]
    assert worker.core.status().generated_tokens == 9


@pytest.mark.parametrize("depth", [1, 2])
def test_a_penalty_uploads_the_prompt_once_and_then_one_token_a_step(depth):
    worker, in_flight, updates = Worker(), deque(), []
    worker.submit("r", list(range(1000)), sampling=PENALISED, n=2)
    worker.step()
    for _ in range(8):
        in_flight.append(worker.core.scheduler.schedule())
        updates.append(in_flight[-1].counts)
        if len(in_flight) == depth:
            worker.core.on_step(sampling_always(5, in_flight.popleft()), 0.01)
    assert [len(update.prompts) for update in updates] == [1] + [0] * 7
    assert [update.tokens.tolist() for update in updates[depth:]] == [[5, 5]] * (8 - depth)


def test_more_penalised_sequences_than_a_step_has_take_over_each_others_counts():
    worker = Worker(sequences=2)
    worker.submit("r", [1, 2], 3, sampling=PENALISED, n=5)
    worker.step()
    while worker.core.scheduler.running:
        rows = worker.step().samples.params["count_row"].tolist()
        assert len(set(rows)) == len(rows) and set(rows) <= {0, 1}


def test_a_prompt_that_waits_for_room_is_not_looked_up_again_until_something_ends():
    worker = Worker(blocks=30)
    worker.submit("running", list(range(60)), 12)
    worker.step()
    worker.submit("waiting", list(range(100, 180)), 2)
    with spy_on(KVCacheManager, "find_hit") as spy:
        for _ in range(11):
            worker.step()
    assert spy.call_count == 1 and spans(worker.step()) == [(0, 80)]


def test_a_beam_that_takes_over_another_touches_only_the_blocks_where_they_differ():
    def the_first_beam_wins(step):
        scores = np.array([[-0.1, -0.2], [-9, -9]], np.float32)[: len(step.top_k)]
        return StepResult(top_k=SampleResult(np.full(scores.shape, [1, 2]), scores=scores))

    worker = Worker()
    worker.submit("r", list(range(2000)), kind=BeamRequest, n=2)
    worker.step(the_first_beam_wins)
    with spy_on(BlockPool, "touch") as spy:
        for _ in range(20):
            worker.step(the_first_beam_wins)
    assert 0 < max(len(call.args[1]) for call in spy.call_args_list) <= 2


def test_sequences_that_sit_out_a_step_still_count_towards_the_limit():
    worker = Worker(sequences=4)
    for id in "abcdef":
        worker.submit(id, [1, 2], 1, sampling=PENALISED)
    scheduler = worker.core.scheduler
    assert len(scheduler.schedule().batch) == 4
    assert scheduler.schedule() is None and len(scheduler.waiting) == 2


def test_a_hand_off_is_not_overtaken_while_it_waits_for_the_limit_of_sequences():
    worker, in_flight = Worker(sequences=2), deque()
    for id in "ab":
        worker.submit(id, [1, 2], 3)
    remote = Request("remote", Prompt(list(range(40))), 3)
    worker.core.on_message(A, Generate(remote, {0: []}, prefill_on=B))
    for id in range(20):
        worker.submit(str(id), [1, 2], 3)
    while not any(to == B for to, _ in worker.core.take_outbox().messages):
        assert len(worker.core.scheduler.waiting) >= 21
        if step := worker.core.scheduler.schedule():
            in_flight.append(step)
        if not step or len(in_flight) == 2:
            worker.core.on_step(sampling_always(5, in_flight.popleft()), 0.01)


def test_a_burst_is_admitted_over_a_few_steps_and_its_backlog_is_counted():
    worker = Worker(sequences=1024)
    for id in range(300):
        worker.submit(str(id), [id, 1, 2])
    assert worker.core.scheduler.backlog().tokens == 600
    assert [len(worker.step().batch) for _ in range(3)] == [128, 256, 300]
    assert worker.core.scheduler.backlog() == (0, 0)
